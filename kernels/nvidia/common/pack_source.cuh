// What the passes that fill Arguments::packed have in common. A block takes one tile of one head of
// K or V.
#pragma once

#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/ptx/quantized.cuh"

namespace attnd::cuda {

inline constexpr int kPackThreads = 256;

// The largest of the block's values, none of which is negative. Call it once.
__device__ __forceinline__ float BlockMax(float own) {
  __shared__ float warps[kPackThreads / 32];
  // Floats that are not negative have the same order as their bits.
  own = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(own)));
  if (LaneIndex() == 0) warps[threadIdx.x / 32] = own;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kPackThreads / 32; ++warp) own = fmaxf(own, warps[warp]);
  return own;
}

// The block's part of K or V.
class PackSource {
 public:
  __device__ __forceinline__ explicit PackSource(const Arguments& arguments)
      : is_key(blockIdx.x % 2 == 0),
        head(blockIdx.x / 2 % arguments.layout.kv_heads),
        tile(blockIdx.x / 2 / arguments.layout.kv_heads),
        dim(is_key ? arguments.key_dim : arguments.value_dim),
        arguments_(arguments),
        origin_(arguments.packed.tiles[tile]),
        sequence_(arguments.sequences[origin_.sequence]),
        visible_(arguments.visibility.KeysOf(sequence_, 0, sequence_.queries)) {}

  // Where a row's vector lies in the cache, or -1 if nothing sees it.
  __device__ __forceinline__ int64_t VectorOf(int row) const {
    const int32_t key = origin_.first_key + row;
    if (key < visible_.begin || key >= visible_.end) return -1;
    return arguments_.layout.VectorOf(sequence_, key, head);
  }

  // The vector's own scale, or 1 if it has none.
  __device__ __forceinline__ float ScaleOf(int64_t vector) const {
    if (arguments_.scaling != Scaling::kByToken) return 1;
    const CacheLayer& cache = arguments_.caches[sequence_.cache];
    return vector < 0 ? 0 : __ldg((is_key ? cache.k_scales : cache.v_scales) + vector);
  }

  // The packed tiles of the whole sequence.
  __device__ __forceinline__ KeyRange TilesOfSequence() const {
    const int32_t first = tile - origin_.first_key / Packed::kKeys;
    return {first + visible_.begin / Packed::kKeys, first + CeilDiv(visible_.end, Packed::kKeys)};
  }

  // Eight elements as they are stored, or zeros.
  template <typename Eight>
  __device__ __forceinline__ Eight Load(int64_t vector, int column) const {
    if (vector < 0 || column >= dim) return {};
    const CacheLayer& cache = arguments_.caches[sequence_.cache];
    const int stride = is_key ? dim : arguments_.value_stride;
    return __ldg(static_cast<const Eight*>(is_key ? cache.k : cache.v) + vector * (stride / 8) +
                 column / 8);
  }

  // Eight quantized elements, as pairs of f16.
  __device__ __forceinline__ uint4 LoadWidened(int64_t vector, int column) const {
    const auto widen = [&](uint32_t bytes) {
      return arguments_.kv_dtype == DType::kFp8 ? WidenToF16<DType::kFp8, false>(bytes)
                                                : WidenToF16<DType::kInt8, false>(bytes);
    };
    const auto stored = Load<uint2>(vector, column);
    const uint2 low = widen(stored.x);
    const uint2 high = widen(stored.y);
    return {low.x, low.y, high.x, high.y};
  }

  const bool is_key;
  const int32_t head;
  const int32_t tile;
  const int dim;

 private:
  const Arguments& arguments_;
  const Packed::Tile origin_;
  const Sequence sequence_;
  const KeyRange visible_;
};

template <auto Kernel>
cudaError_t LaunchPack(const Arguments& arguments, cudaStream_t stream) {
  const cudaError_t error = AllowSharedMemory<Kernel>(0);
  if (error != cudaSuccess || arguments.packed.count == 0) return error;
  Kernel<<<2 * arguments.packed.count * arguments.layout.kv_heads, kPackThreads, 0, stream>>>(
      arguments);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
