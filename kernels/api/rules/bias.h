// Where a score's bias lies. Every fast kernel shares this; the reference keeps its own copy.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/api/problem.h"
#include "kernels/base/host_device.h"

namespace attnd {

// The element for a row's key 0. Key j's is j * key_stride further on. `index` is the sequence's in
// Problem::sequences. With pages, the columns also count the keys that a window has left behind.
ATTND_SHARED int64_t BiasRowOf(const Bias& bias, const Sequence& sequence, bool paged,
                               int32_t index, int32_t head, int32_t query) {
  return index * bias.sequence_stride + head * bias.head_stride + query * bias.query_stride +
         (paged ? sequence.key_position * bias.key_stride : 0);
}

// A bias of -inf hides a key, whatever its score.
ATTND_SHARED float Biased(float score, float bias) {
  return bias == -INFINITY ? bias : score + bias;
}

}  // namespace attnd
