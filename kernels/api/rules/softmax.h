// The score modifiers and the end of an online softmax, shared by every fast kernel.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/api/visibility.h"
#include "kernels/base/host_device.h"

namespace attnd {

inline constexpr float kNoScore = -INFINITY;

// Applies softcap (0 is off) and then ALiBi to a scaled score. F is a float or a vector of them.
template <typename F, typename Tanh>
ATTND_SHARED F ModifyScore(F score, float softcap, F slope, F distance, Tanh tanh) {
  if (softcap != 0) score = softcap * tanh(score / softcap);
  return score - slope * distance;
}

// Kernels measure ALiBi's distance from a row's nearest visible key. The rest of the distance is
// the same for all of the row's keys, so it moves only lse, and leaving it out of the scores keeps
// their precision when the keys lie far from the query. The parts of a row share one origin.
struct AlibiOrigin {
  int32_t key = 0;
  float gap = 0;  // From the query to `key`.
};

ATTND_SHARED AlibiOrigin AlibiOriginOf(const Sequence& sequence, int32_t query, KeyRange keys) {
  const int64_t diagonal = DiagonalOf(sequence, query);
  const auto key = Clamp<int64_t>(diagonal, keys.begin, keys.end - 1);
  return {static_cast<int32_t>(key),
          static_cast<float>(diagonal > key ? diagonal - key : key - diagonal)};
}

struct RowResult {
  float factor;  // Turns the row's weighted sum of values into its output.
  float lse;
};

// Ends a row whose weights were exp(score - reference) and add up to `sum`. `sink` is kNoScore when
// there is none. The sink merges as a part whose output is 0 and whose lse is the sink.
ATTND_SHARED RowResult FinishRow(float reference, float sum, float sink) {
  if (sum == 0) return {0, sink};
  if (sink == kNoScore) return {1 / sum, reference + logf(sum)};
  const float top = fmaxf(reference, sink);
  const float share = expf(reference - top);
  const float total = sum * share + expf(sink - top);
  return {share / total, top + logf(total)};
}

}  // namespace attnd
