#include "kernels/nvidia/common/pack_source.cuh"
#include "kernels/nvidia/common/ptx/fragment.cuh"
#include "kernels/nvidia/common/widen.h"

namespace attnd::cuda {
namespace {

__global__ __launch_bounds__(kPackThreads) void Widen(const __grid_constant__ Arguments arguments) {
  const PackSource source(arguments);
  const CacheLayer widened = WidenedOf(arguments);
  const bool quantized = arguments.key_scales != nullptr;
  const int chunks = source.dim / 8;
  const auto widen = [&](int64_t stored, int column) {
    if (!quantized) return source.Load<uint4>(stored, column);
    const uint4 pairs = source.LoadWidened(stored, column);
    if (arguments.dtype != DType::kBF16) return pairs;
    const auto convert = [](uint32_t halves) {
      const float2 pair = __half22float2(reinterpret_cast<const __half2&>(halves));
      return Pack<__nv_bfloat16>(pair.x, pair.y);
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
  const int64_t pitch = int64_t{arguments.layout.kv_heads} * chunks;
  uint4* to = static_cast<uint4*>(source.is_key ? widened.k : widened.v) +
              (int64_t{source.tile} * Packed::kKeys + first_row) * pitch + source.head * chunks;
  for (int chunk = threadIdx.x % 8; chunk < chunks; chunk += 8) {
    uint4 pairs[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) pairs[i] = widen(stored[i], 8 * chunk);
#pragma unroll
    for (int i = 0; i < kRows; ++i) to[i * kStep * pitch + chunk] = pairs[i];
  }
}

}  // namespace

cudaError_t LaunchWiden(const Arguments& arguments, cudaStream_t stream) {
  return LaunchPack<Widen>(arguments, stream);
}

}  // namespace attnd::cuda
