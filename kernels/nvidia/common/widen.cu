#include "kernels/gpu/kernels/page_scales.h"
#include "kernels/nvidia/common/pack_source.cuh"
#include "kernels/nvidia/common/ptx/fragment.cuh"
#include "kernels/nvidia/common/widen.h"

namespace attnd::cuda {
namespace {

__global__ __launch_bounds__(kPackThreads) void FindLargestScales(
    const __grid_constant__ Arguments arguments) {
  const PackSource source(arguments);
  const float scale = source.ScaleOf(source.VectorOf(threadIdx.x % Packed::kKeys));
  const float largest = BlockMax(fmaxf(fabsf(scale), 0));  // Without a NaN.
  if (threadIdx.x != 0) return;
  RangesOf(arguments, source.is_key, source.head)[source.tile].largest_scale = largest;
}

// Records the unit of the block's tile, and returns its inverse.
__device__ __forceinline__ float ChooseUnit(const Arguments& arguments, const PackSource& source) {
  TileRange* ranges = RangesOf(arguments, source.is_key, source.head);
  const KeyRange tiles = source.TilesOfSequence();
  float largest = 0;
  for (int32_t tile = tiles.begin + threadIdx.x; tile < tiles.end; tile += kPackThreads) {
    largest = fmaxf(largest, ranges[tile].largest_scale);
  }
  const gpu::PowerOfTwo unit = gpu::F16UnitFor(BlockMax(largest));
  if (threadIdx.x == 0) ranges[source.tile].unit = unit.value();
  return unit.inverse();
}

__global__ __launch_bounds__(kPackThreads) void Widen(const __grid_constant__ Arguments arguments) {
  const PackSource source(arguments);
  const CacheLayer widened = WidenedOf(arguments);
  const int chunks = source.dim / 8;
  const auto widen = [&](int64_t stored, int column, float scale) {
    if (arguments.kv_dtype == arguments.dtype) return source.Load<uint4>(stored, column);
    const uint4 pairs = source.LoadWidened(stored, column);
    const auto convert = [&](uint32_t halves) {
      const float2 pair = __half22float2(reinterpret_cast<const __half2&>(halves));
      return arguments.dtype == DType::kF16 ? Pack<__half>(pair.x * scale, pair.y * scale)
                                            : Pack<__nv_bfloat16>(pair.x * scale, pair.y * scale);
    };
    return uint4{convert(pairs.x), convert(pairs.y), convert(pairs.z), convert(pairs.w)};
  };
  // Eight threads take a row. Each looks up all of its rows' pages at once.
  constexpr int kStep = kPackThreads / 8;
  constexpr int kRows = Packed::kKeys / kStep;
  const int first_row = threadIdx.x / 8;
  int64_t stored[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) stored[i] = source.VectorOf(first_row + i * kStep);
  float scales[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) scales[i] = source.ScaleOf(stored[i]);
  if (WidensInUnits(arguments.dtype, arguments.scaling)) {
    const float inverse = ChooseUnit(arguments, source);
#pragma unroll
    for (float& scale : scales) scale *= inverse;
  }
  const int64_t pitch = int64_t{arguments.layout.kv_heads} * chunks;
  uint4* to = static_cast<uint4*>(source.is_key ? widened.k : widened.v) +
              (int64_t{source.tile} * Packed::kKeys + first_row) * pitch + source.head * chunks;
  for (int chunk = threadIdx.x % 8; chunk < chunks; chunk += 8) {
    uint4 pairs[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) pairs[i] = widen(stored[i], 8 * chunk, scales[i]);
#pragma unroll
    for (int i = 0; i < kRows; ++i) to[i * kStep * pitch + chunk] = pairs[i];
  }
}

}  // namespace

cudaError_t LaunchWiden(const Arguments& arguments, cudaStream_t stream) {
  if (WidensInUnits(arguments.dtype, arguments.scaling)) {
    const cudaError_t error = LaunchPack<FindLargestScales>(arguments, stream);
    if (error != cudaSuccess) return error;
  }
  return LaunchPack<Widen>(arguments, stream);
}

}  // namespace attnd::cuda
