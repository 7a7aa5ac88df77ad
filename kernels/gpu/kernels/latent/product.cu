// The product with each head's matrix for every type and size, on the ordinary units. A block takes
// a tile at a time, and passes slabs of both operands through shared memory. Each sum takes its
// inputs in order, whatever the tile's shape.
#include <algorithm>
#include <cmath>

#include "kernels/api/visibility.h"
#include "kernels/gpu/kernels/latent/launch.h"
#include "kernels/gpu/kernels/latent/tiles.h"
#include "kernels/gpu/kernels/portable.cuh"

namespace attnd::gpu {
namespace {

// The threads are a square. Each has every kSide-th token and output of the tile.
constexpr int kSide = 16;
constexpr int kThreads = kSide * kSide;
constexpr int kWide = 4;
constexpr int kSlab = 64;
constexpr int kPitch = kSlab + 1;  // Odd, so that a column's rows lie in different banks.

// What lies outside the first `rows` and `depth` becomes zeros.
template <int Rows, typename T>
__device__ __forceinline__ void LoadSlab(const T* from, int64_t pitch, int32_t rows, int32_t depth,
                                         float* to) {
  const int column = threadIdx.x % kSlab;
#pragma unroll
  for (int top = 0; top < Rows; top += kThreads / kSlab) {
    const int row = top + threadIdx.x / kSlab;
    to[row * kPitch + column] =
        row < rows && column < depth ? static_cast<float>(from[row * pitch + column]) : 0;
  }
}

template <typename T, int Tall>
__global__ __launch_bounds__(kThreads) void MultiplyHeads(const HeadProduct product) {
  using Tile = HeadTile<Tall * kSide, kWide * kSide>;
  __shared__ float x[Tall * kSide * kPitch];
  __shared__ float weight[kWide * kSide * kPitch];
  const int row = threadIdx.x / kSide;
  const int column = threadIdx.x % kSide;
  for (int64_t index = blockIdx.x; index < Tile::CountOf(product); index += gridDim.x) {
    const Tile tile(product, index);
    const int32_t tokens = product.tokens - tile.first_token;
    const int32_t outputs = product.outputs - tile.first_output;
    const T* const own_x =
        static_cast<const T*>(product.x.data) + product.x.OffsetOf(tile.first_token, tile.head);
    const T* const own_weight =
        static_cast<const T*>(product.weight) + tile.WeightOffset(product, tile.first_output);
    float sums[Tall][kWide] = {};
    for (int32_t first = 0; first < product.inputs; first += kSlab) {
      const int32_t depth = Clamp(product.inputs - first, 0, kSlab);
      LoadSlab<kWide * kSide>(own_weight + first, product.inputs, outputs, depth, weight);
      LoadSlab<Tall * kSide>(own_x + first, product.x.token_pitch, tokens, depth, x);
      __syncthreads();
      for (int32_t d = 0; d < depth && row < tokens; ++d) {
#pragma unroll
        for (int i = 0; i < Tall * kWide; ++i) {
          float& sum = sums[i / kWide][i % kWide];
          sum = fmaf(x[(i / kWide * kSide + row) * kPitch + d],
                     weight[(i % kWide * kSide + column) * kPitch + d], sum);
        }
      }
      __syncthreads();
    }
    T* const y = static_cast<T*>(product.y.data) + tile.first_output;
#pragma unroll
    for (int i = 0; i < Tall * kWide; ++i) {
      const int token = i / kWide * kSide + row;
      const int output = i % kWide * kSide + column;
      if (token >= tokens || output >= outputs) continue;
      y[product.y.OffsetOf(tile.first_token + token, tile.head) + output] =
          static_cast<T>(sums[i / kWide][i % kWide]);
    }
  }
}

template <typename T, int Tall>
Error LaunchShape(const HeadProduct& product, StreamHandle stream) {
  const int64_t tiles = HeadTile<Tall * kSide, kWide * kSide>::CountOf(product);
  return LaunchInTurn<MultiplyHeads<T, Tall>>(std::min(tiles, kMostBlocks / 2), kThreads, stream,
                                              product);
}

template <typename T>
Error LaunchType(const HeadProduct& product, StreamHandle stream) {
  return product.tokens <= 2 * kSide ? LaunchShape<T, 1>(product, stream)
                                     : LaunchShape<T, 4>(product, stream);
}

}  // namespace

Error LaunchHeadProduct(const HeadProduct& product, StreamHandle stream) {
  if (product.dtype == DType::kF32) return LaunchType<float>(product, stream);
  if (product.dtype == DType::kF16) return LaunchType<Half>(product, stream);
  return LaunchType<BFloat>(product, stream);
}

}  // namespace attnd::gpu
