// Projects up to 16 tokens, which takes as long as reading the weight. A block takes 16 outputs,
// and its warps take the slabs in turn, straight into registers. Many small blocks keep the
// memory's channels evenly loaded, and the first load has nothing to wait for.
#include <algorithm>

#include "kernels/nvidia/ampere/project.h"
#include "kernels/nvidia/common/ptx/copies.cuh"
#include "kernels/nvidia/common/ptx/mma.cuh"

namespace attnd::cuda {
namespace {

using gpu::PackedWeight;

constexpr int kTokens = 16;
constexpr int kOutputs = 16;
constexpr int kMostWarps = 16;
constexpr int kResidentWarps = 32;  // The warps on a multiprocessor, at 64 registers each.

// A lane's part of a slab: chunks lane % 4 and 4 + lane % 4 of its two rows. The order of a sum is
// free, so each register goes to the tensor cores as it lies, on both sides.
struct Slab {
  uint4 chunks[2][2];
};

__device__ __forceinline__ uint4 LoadOnce(const char* chunk) {
  uint4 bytes;
  asm volatile(
      "ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(bytes.x), "=r"(bytes.y), "=r"(bytes.z), "=r"(bytes.w)
      : "l"(chunk), "l"(CachePolicy(true)));
  return bytes;
}

// `own` is the lane's first chunk. The swizzle keeps its second 64 bytes away.
__device__ __forceinline__ Slab LoadWeight(const char* own) {
  constexpr int kLower = 8 * PackedWeight::kRowBytes;
  const char* second = reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(own) ^ 64);
  return {{{LoadOnce(own), LoadOnce(second)}, {LoadOnce(own + kLower), LoadOnce(second + kLower)}}};
}

// What lies outside x is zeros.
template <typename T>
__device__ __forceinline__ void LoadTokens(const ProjectionArguments& arguments, int32_t slab,
                                           Slab& x) {
  const uint32_t chunks = arguments.inputs * sizeof(T) / PackedWeight::kChunkBytes;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = RowOf(i / 2);
    const uint32_t chunk = 8 * slab + i % 2 * 4 + LaneIndex() % 4;
    x.chunks[i / 2][i % 2] =
        token < arguments.tokens && chunk < chunks
            ? __ldg(static_cast<const uint4*>(arguments.x) + (token * chunks + chunk))
            : uint4{};
  }
}

template <typename T>
__device__ __forceinline__ void Add(Fragment<kOutputs>& sums, const Slab& x, const Slab& weight) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 upper = x.chunks[0][half];
    const uint4 lower = x.chunks[1][half];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint4 own = weight.chunks[row][half];
      Mma<T>(&sums.values[4 * row], {upper.x, lower.x, upper.y, lower.y}, own.x, own.y);
      Mma<T>(&sums.values[4 * row], {upper.z, lower.z, upper.w, lower.w}, own.z, own.w);
    }
  }
}

// With one row of tiles, both orders take them from left to right, so none is looked up.
template <typename T>
__global__ __launch_bounds__(32 * kMostWarps, kResidentWarps / kMostWarps) void ProjectFew(
    const __grid_constant__ ProjectionArguments arguments) {
  extern __shared__ float partial[][kTokens * kOutputs];
  const PackedWeight& weight = arguments.weight;
  const int warp = threadIdx.x / 32;
  const int warps = blockDim.x / 32;
  const int32_t output = blockIdx.x * kOutputs + threadIdx.x % kOutputs;
  const float bias = weight.bias ? __ldg(weight.bias + output) : 0;
  Fragment<kOutputs> sums = {};
  const char* own = weight.data + weight.RowOffset(warp, blockIdx.x * kOutputs + RowOf(0)) +
                    PackedWeight::ChunkOffset(RowOf(0), LaneIndex() % 4);
  // A step ends by loading x for the next, so that all of a step's loads are in flight together.
  Slab x;
  LoadTokens<T>(arguments, warp, x);
#pragma unroll 1
  for (int32_t slab = warp; slab < weight.slabs; slab += warps, own += weight.RowOffset(warps, 0)) {
    Add<T>(sums, x, LoadWeight(own));
    LoadTokens<T>(arguments, slab + warps, x);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    reinterpret_cast<float2&>(partial[warp][RowOf(i % 2) * kOutputs + ColumnOf(i / 2 * 2)]) = {
        sums.values[2 * i], sums.values[2 * i + 1]};
  }
  __syncthreads();
  if (output >= arguments.outputs) return;
#pragma unroll 1
  for (int index = threadIdx.x; index < arguments.tokens * kOutputs; index += blockDim.x) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kMostWarps; ++other)
      sum += other < warps ? partial[other][index] : 0;
    static_cast<T*>(arguments.y)[int64_t{index / kOutputs} * arguments.outputs + output] =
        T(sum + bias);
  }
}

// It keeps the default split of shared memory and L1, as loads in flight need room in L1.
cudaError_t Launch(const Projection& projection, const ProjectionPlan& plan,
                   const ProjectionArguments& arguments, int multiprocessors, cudaStream_t stream) {
  const int blocks = plan.size();
  const int for_one_wave = kResidentWarps / CeilDiv(blocks, multiprocessors);
  const int warps = for_one_wave < 6 ? 8 : std::min(for_one_wave, kMostWarps);
  const auto kernel = projection.dtype == DType::kF32   ? ProjectFew<float>
                      : projection.dtype == DType::kF16 ? ProjectFew<__half>
                                                        : ProjectFew<__nv_bfloat16>;
  kernel<<<blocks, 32 * warps, warps * sizeof(float[kTokens][kOutputs]), stream>>>(arguments);
  return cudaGetLastError();
}

bool Supports(const Projection& projection) {
  return projection.tokens <= kTokens && !projection.batch_invariant && HasPlainInputs(projection);
}

}  // namespace

ProjectionSpec ProjectFewKernel() {
  return {
      .name = "cuda-project-few",
      .runs_on = IsAmpereOrLater,
      .supports = Supports,
      .shapes = [](const Projection&, int) { return std::vector<TileShape>{{kTokens, kOutputs}}; },
      .launch = Launch};
}

}  // namespace attnd::cuda
