// TMA descriptors that move a run of one head's rows, and never touch a row past the run's end.
//
// In a ragged batch the rows after a sequence belong to its neighbour. They may hold NaN, which a
// probability of 0 does not cancel, and a store must not reach them. TMA clips only at the bounds
// of a dimension, so the rows appear in the descriptor twice, with the same stride: once as a
// dimension that is exactly one box long, and once as the run's end. A run of n rows starts at
// coordinate (box - n) of the first, which makes the hardware clip after n rows: loads give zeros
// there, and stores are dropped. The base address is one box early to make up for it. A run must
// not be empty: a box that is wholly clipped faults when that address is not mapped. A box that
// starts at coordinate -n has its first n rows clipped, and needs that address to be mapped too.
//
//   dimension 0   a head's elements, clipped likewise
//   dimension 1   box - n
//   dimension 2   the head
//   dimension 3   first row + n
//
// A box is a piece of 64 columns, the width of the 128-byte swizzle.
#pragma once

#include <cstdint>

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "kernels/base/host_device.h"

namespace attnd::hopper {

inline constexpr int kSwizzleElements = 64;

// Describes the first `dim` elements of each head in a [rows, heads, stride] tensor of 16 bits.
cudaError_t EncodeRowMap(CUtensorMap& map, const void* tensor, int64_t rows, int heads, int dim,
                         int stride, int box_rows);

// The same for boxes that hold `box_heads` heads of each row, a row's heads together. Dimensions 1
// and 2 trade places.
cudaError_t EncodeFoldedMap(CUtensorMap& map, const void* tensor, int64_t rows, int heads, int dim,
                            int box_rows, int box_heads);

// Describes the vectors of K or V in a cache, for boxes that lie within one page.
inline constexpr int kPageBoxRows = 16;
inline constexpr uint32_t kMostPageVectors = (1U << 31) - 2 * kPageBoxRows;
cudaError_t EncodePageMap(CUtensorMap& map, const void* vectors, int dim, int stride);

// Describes a dense matrix of 16 bits. A box has 32 or 64 columns, and is swizzled over its width.
cudaError_t EncodeMatrixMap(CUtensorMap& map, const void* matrix, int64_t rows, int64_t columns,
                            int box_rows, int box_columns);

// Cuts x into boxes that never pass its last row, as TMA takes 5 ns for each row of zeros. So the
// last tile may repeat some tokens, and write the same results for them.
struct TokenBoxes {
  int32_t tokens;
  int32_t tile_tokens;

  ATTND_SHARED int32_t rows() const { return tokens < tile_tokens ? tokens : tile_tokens; }
  ATTND_SHARED int32_t StartOf(int32_t first) const {
    return first < tokens - rows() ? first : tokens - rows();
  }
};

}  // namespace attnd::hopper
