// Copies pages into Arguments::packed as contiguous K and V in q's type, for kernels that cannot
// read them where they lie. Quantized pages come without their scales.
#pragma once

#include <cstdint>

#include "kernels/nvidia/common/launch.h"

namespace attnd::cuda {

// For KernelSpec::packed_bytes.
inline int64_t BytesToWidenPages(const Problem& problem) {
  if (!problem.paged()) return 0;
  return int64_t{2} * Packed::kKeys * problem.kv_heads * (problem.key_dim + problem.value_dim);
}

ATTND_SHARED CacheLayer WidenedOf(const Arguments& arguments) {
  const int64_t vectors =
      int64_t{arguments.packed.count} * Packed::kKeys * arguments.layout.kv_heads;
  return {arguments.packed.data, arguments.packed.data + 2 * vectors * arguments.key_dim};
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
