// Copies pages into Arguments::packed as contiguous K and V in q's type, for kernels that cannot
// read them where they lie. Fixed scales are left to those kernels. A token's own scale is applied
// here, so its elements are rounded as a cache of q's type would round them.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/nvidia/common/launch.h"

namespace attnd::cuda {

// With WidensInUnits, of one head of a tile of K or V.
struct TileRange {
  float largest_scale;
  float unit;  // What its elements were divided by. A sequence's tiles agree.
};

// For KernelSpec::packed_bytes.
inline int64_t BytesToWidenPages(const Problem& problem) {
  if (!problem.paged()) return 0;
  const int64_t vectors = int64_t{2} * Packed::kKeys * (problem.key_dim + problem.value_dim);
  return problem.kv_heads * (vectors + 2 * int64_t{sizeof(TileRange)});
}

// Steps of any type may share quantized pages, so their values need not suit f16's range.
ATTND_SHARED bool WidensInUnits(DType dtype, Scaling scaling) {
  return dtype == DType::kF16 && scaling == Scaling::kByToken;
}

ATTND_SHARED CacheLayer WidenedOf(const Arguments& arguments) {
  const int64_t vectors =
      int64_t{arguments.packed.count} * Packed::kKeys * arguments.layout.kv_heads;
  return {arguments.packed.data, arguments.packed.data + 2 * vectors * arguments.key_dim};
}

// One for each tile. They follow the widened V.
ATTND_SHARED TileRange* RangesOf(const Arguments& arguments, bool is_key, int32_t head) {
  const int64_t tiles = arguments.packed.count;
  char* end = static_cast<char*>(WidenedOf(arguments).v) +
              2 * tiles * Packed::kKeys * arguments.layout.kv_heads * arguments.value_dim;
  return reinterpret_cast<TileRange*>(end) + (2 * head + (is_key ? 0 : 1)) * tiles;
}

// What q.k and the output must be multiplied by, for an item that reads widened pages or K and V
// that are not quantized.
struct ItemScales {
  float score = 1;  // Positive, if the problem's scale is plain.
  float value = 1;
};

ATTND_SHARED ItemScales ScalesOf(const Arguments& arguments, const WorkItem& item) {
  if (arguments.key_scales != nullptr) {
    return {arguments.scale * arguments.key_scales[item.kv_head],
            arguments.value_scales[item.kv_head]};
  }
  if (!WidensInUnits(arguments.dtype, arguments.scaling) || item.keys.size() == 0) {
    return {arguments.scale};
  }
  const int32_t tile =
      arguments.packed.tile_offsets[item.sequence] + item.keys.begin / Packed::kKeys;
  // No product of f16 shows under this bound.
  return {fmaxf(arguments.scale * RangesOf(arguments, true, item.kv_head)[tile].unit, 1e-30F),
          RangesOf(arguments, false, item.kv_head)[tile].unit};
}

// A sequence's K and V as [rows, kv_heads, dim]: the caller's own, or its widened pages.
struct ContiguousKeys {
  CacheLayer cache;
  int64_t first_row;  // The row of key 0, which may not have been copied.
  int32_t value_stride;
};

ATTND_SHARED ContiguousKeys ContiguousKeysOf(const Arguments& arguments, int32_t sequence) {
  if (arguments.layout.page_size == 0) {
    return {arguments.caches[0], arguments.sequences[sequence].key_row, arguments.value_stride};
  }
  return {WidenedOf(arguments), int64_t{arguments.packed.tile_offsets[sequence]} * Packed::kKeys,
          arguments.value_dim};
}

cudaError_t LaunchWiden(const Arguments& arguments, cudaStream_t stream);

}  // namespace attnd::cuda
