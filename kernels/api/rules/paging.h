// Where a key lies. Every fast kernel shares this; the reference keeps its own copy.
#pragma once

#include <cstdint>

#include "kernels/api/problem.h"
#include "kernels/base/host_device.h"

namespace attnd {

// Counts vectors of K or V: from the start of a CacheLayer, or of contiguous K/V, which is laid out
// as pages of one token are and needs no table.
struct KeyLayout {
  const int32_t* pages = nullptr;
  int32_t page_size = 0;  // 0 when contiguous.
  int32_t kv_heads = 1;

  ATTND_SHARED int64_t VectorAt(int64_t page, int32_t token, int32_t head) const {
    return (page * kv_heads + head) * page_size + token;
  }

  ATTND_SHARED int64_t VectorOf(const Sequence& sequence, int32_t key, int32_t head) const {
    if (page_size == 0) return int64_t{sequence.key_row + key} * kv_heads + head;
    return VectorAt(pages[sequence.first_page + key / page_size], key % page_size, head);
  }

  ATTND_SHARED int64_t VectorOf(const Slot& slot, int32_t head) const {
    return VectorAt(slot.index / page_size, static_cast<int32_t>(slot.index % page_size), head);
  }
};

}  // namespace attnd
