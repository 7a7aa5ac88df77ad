// A block takes one tile of one head of K or V. A thread takes eight columns of eight keys.
#include "kernels/nvidia/common/pack_source.cuh"
#include "kernels/nvidia/common/tma.cuh"
#include "kernels/nvidia/hopper/prefill/e4m3.cuh"
#include "kernels/nvidia/hopper/prefill/pack.h"

namespace attnd::hopper {
namespace {

constexpr int kThreads = cuda::kPackThreads;
constexpr int kKeys = cuda::Packed::kKeys;

// A warp has 32 columns of 64 keys, so it reads and writes whole sectors either way round.
// Quantized pages are read as f16.
template <bool Half>
__global__ __launch_bounds__(kThreads) void PackFp8(
    const __grid_constant__ cuda::Arguments arguments) {
  const cuda::PackSource source(arguments);
  const int warp = threadIdx.x / 32;
  const int chunk = warp % 4 * 4 + cuda::LaneIndex() % 4;
  const int group = warp / 4 * 8 + cuda::LaneIndex() / 4;
  // The key at position 8 group + i of a row of Fp8Tile::values.
  const auto row_of = [&](int i) {
    return group / 2 * 16 + group % 2 * 4 + i / 4 * 2 + i % 2 + i / 2 % 2 * 8;
  };

  __shared__ int64_t vectors[kKeys];
  if (threadIdx.x < kKeys) vectors[threadIdx.x] = source.VectorOf(threadIdx.x);
  __syncthreads();
  uint4 loaded[8];
  float scales[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) scales[i] = Half ? source.ScaleOf(vectors[row_of(i)]) : 1;
  if (Half && arguments.kv_dtype != arguments.dtype) {
#pragma unroll
    for (int i = 0; i < 8; ++i) loaded[i] = source.LoadWidened(vectors[row_of(i)], 8 * chunk);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) loaded[i] = source.Load<uint4>(vectors[row_of(i)], 8 * chunk);
  }
  const auto at = [&](int i, int column) {
    const uint32_t pairs[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
    const float2 pair = Unpack(Half, pairs[column / 2]);
    return (column % 2 == 0 ? pair.x : pair.y) * scales[i];
  };
  using Pair = std::conditional_t<Half, __half2, __nv_bfloat162>;
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto size = [&](int j) { return __habs2(reinterpret_cast<const Pair*>(&loaded[i])[j]); };
    const Pair top = __hmax2(__hmax2(size(0), size(1)), __hmax2(size(2), size(3)));
    largest = fmaxf(largest, fmaxf(__low2float(top), __high2float(top)) * fabsf(scales[i]));
  }
  const float scale = E4m3ScaleFor(cuda::BlockMax(largest));
  const float inverse = 1 / scale;

  Fp8Tile& tile = Fp8TileOf(arguments, source.tile, source.head);
  const auto store = [&](uint8_t* matrix, int row, int eighth, auto element) {
    const auto four = [&](int i) {
      return PackE4m3(element(i) * inverse, element(i + 1) * inverse, element(i + 2) * inverse,
                      element(i + 3) * inverse);
    };
    *reinterpret_cast<uint2*>(matrix + SwizzledOffset(row, eighth / 2) + eighth % 2 * 8) = {
        four(0), four(4)};
  };
  if (source.is_key) {
#pragma unroll
    for (int i = 0; i < 8; ++i) store(tile.keys, row_of(i), chunk, [&](int j) { return at(i, j); });
  } else {
#pragma unroll
    for (int j = 0; j < 8; ++j)
      store(tile.values, 8 * chunk + j, group, [&](int i) { return at(i, j); });
  }
  if (threadIdx.x != 0) return;
  // A fixed scale of V is applied to the finished row, which may be merged from splits.
  const bool scaled = source.is_key && arguments.key_scales;
  (source.is_key ? tile.scales.x : tile.scales.y) =
      scale * (scaled ? arguments.key_scales[source.head] : 1);
}

}  // namespace

cudaError_t LaunchPackFp8(const cuda::Arguments& arguments, cudaStream_t stream) {
  const bool half = arguments.kv_dtype != DType::kBF16;
  return (half ? cuda::LaunchPack<PackFp8<true>> : cuda::LaunchPack<PackFp8<false>>)(arguments,
                                                                                     stream);
}

}  // namespace attnd::hopper
