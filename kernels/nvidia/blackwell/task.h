// A work item as the Tile kernel reads it. Tile code cannot call the shared rules of visibility and
// paging, so a small kernel applies them first, and leaves one of these for each item.
#pragma once

#include <cstdint>

namespace attnd::blackwell {

// What a kernel is compiled for, beside its sizes.
enum class Form : uint8_t {
  kFast,    // Flushes subnormal probabilities and divides approximately.
  kExact,   // Does neither. Only bench/ladder.py runs it.
  kMasked,  // kFast, for the sequences that have a mask. The other forms leave those out.
};

// Rows and keys count from the item's first. Strides are in elements, and multiples of 8.
struct alignas(128) Task {
  const void* q;
  const void* k;
  const void* v;
  void* out;
  float* lse;
  // Key j >= first_masked_key is hidden from row i if mask[i * mask_stride + j] is 0.
  const uint8_t* mask;
  // Row i sees keys [begins[i], ends[i]). These have an entry for every row of the tile.
  const int32_t* begins;
  const int32_t* ends;
  int32_t rows;
  int32_t keys;
  int32_t mask_stride;  // 0 when the sequence has no mask.
  int32_t first_masked_key;
  // Every row sees keys [common_begin, common_end), so tiles inside them hide nothing.
  int32_t common_begin;
  int32_t common_end;
  int32_t key_stride;
  int32_t value_stride;
  float scale;  // Positive.
  float value_scale;
  float sink;
};

}  // namespace attnd::blackwell
