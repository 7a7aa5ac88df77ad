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
#pragma unroll 4
  for (int index = threadIdx.x; index < Packed::kKeys * chunks; index += kPackThreads) {
    const int row = index / chunks;
    const int chunk = index % chunks;
    const int64_t stored = source.VectorOf(row);
    uint4 pairs =
        quantized ? source.LoadWidened(stored, 8 * chunk) : source.Load<uint4>(stored, 8 * chunk);
    if (quantized && arguments.dtype == DType::kBF16) {
      const auto convert = [](uint32_t halves) {
        const float2 pair = __half22float2(reinterpret_cast<const __half2&>(halves));
        return Pack<__nv_bfloat16>(pair.x, pair.y);
      };
      pairs = {convert(pairs.x), convert(pairs.y), convert(pairs.z), convert(pairs.w)};
    }
    const int64_t vector =
        (int64_t{source.tile} * Packed::kKeys + row) * arguments.layout.kv_heads + source.head;
    static_cast<uint4*>(source.is_key ? widened.k : widened.v)[vector * chunks + chunk] = pairs;
  }
}

}  // namespace

cudaError_t LaunchWiden(const Arguments& arguments, cudaStream_t stream) {
  return LaunchPack<Widen>(arguments, stream);
}

}  // namespace attnd::cuda
