// A persistent block on each multiprocessor: one warpgroup loads, and two or three compute.
//
// At D = 128 a step of 128 rows by 128 keys is 8.4 MFLOP for 64 KiB of K and V, so the tensor cores
// are the limit as long as K and V come from L2. The plan's order sees to that.
#include "kernels/hopper/consumer.cuh"
#include "kernels/hopper/prefill.h"
#include "kernels/hopper/producer.cuh"

namespace attnd::hopper {
namespace {

template <typename S>
__global__ __launch_bounds__(S::kThreads, 1) void HopperPrefill(
    const __grid_constant__ cuda::Arguments arguments, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& pipeline = *reinterpret_cast<Pipeline<S>*>(memory);
  if (threadIdx.x == 0) {
    PrefetchMap(maps.q);
    pipeline.Init();
    pipeline.first_ticket = cuda::FirstTicket(arguments);
  }
  __syncthreads();
  if (pipeline.first_ticket >= arguments.item_count) return;

  const int warp = cuda::Uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kProducerRegisters));
    if (warp == 0) ProduceJobs(pipeline, arguments, maps.q);
    if (warp == 1 && cuda::LaneIndex() == 0) ProduceTiles<S, true>(pipeline, maps.k);
    if (warp == 2 && cuda::LaneIndex() == 0) ProduceTiles<S, false>(pipeline, maps.v);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kConsumerRegisters));
    Consumer<S>(pipeline, arguments, maps.out, warp - 4).Run();
  }
}

template <typename S>
cudaError_t LaunchShape(const Problem& problem, const cuda::Arguments& arguments, uint32_t blocks,
                        cudaStream_t stream) {
  static_assert(sizeof(Pipeline<S>) <= 227 * 1024, "more shared memory than a block may have");
  TensorMaps maps;
  const int64_t queries = problem.query_rows();
  const int64_t keys = problem.key_rows();
  for (const cudaError_t error :
       {EncodeRowMap(maps.q, arguments.q, queries, problem.q_heads, S::kDim, S::kRows),
        EncodeRowMap(maps.k, arguments.caches[0].k, keys, problem.kv_heads, S::kDim, kTileKeys),
        EncodeRowMap(maps.v, arguments.caches[0].v, keys, problem.kv_heads, S::kDim, kTileKeys),
        EncodeRowMap(maps.out, arguments.out, queries, problem.q_heads, S::kDim, kWarpRows),
        cuda::AllowSharedMemory<HopperPrefill<S>>(sizeof(Pipeline<S>))}) {
    if (error != cudaSuccess) return error;
  }
  HopperPrefill<S><<<blocks, S::kThreads, sizeof(Pipeline<S>), stream>>>(arguments, maps);
  return cudaGetLastError();
}

cudaError_t Launch(const Problem& problem, const cuda::Arguments& arguments, uint32_t blocks,
                   cudaStream_t stream) {
  const bool half = problem.dtype == DType::kF16;
  const auto launch =
      problem.key_dim == 64
          ? (half ? LaunchShape<Shape<__half, 64>> : LaunchShape<Shape<__nv_bfloat16, 64>>)
          : (half ? LaunchShape<Shape<__half, 128>> : LaunchShape<Shape<__nv_bfloat16, 128>>);
  return launch(problem, arguments, blocks, stream);
}

bool Supports(const Problem& problem) {
  // OnlineSoftmax needs a positive scale that stays finite and normal in base 2.
  const bool plain_scores = problem.scale > 1e-30f && problem.scale < 1e30f && !problem.softcap &&
                            problem.alibi_slopes.empty();
  return plain_scores && !problem.paged() && problem.dtype != DType::kF32 &&
         problem.key_dim == problem.value_dim && (problem.key_dim == 64 || problem.key_dim == 128);
}

Tiling TilingFor(const Problem& problem) {
  const int rows = ConsumersFor(problem.key_dim) * kGroupRows;
  return {.rows = rows, .keys = kTileKeys, .row_step = rows};
}

}  // namespace

cuda::KernelSpec PrefillKernel() {
  return {.name = "hopper-wgmma",
          .slice_steps = 400,
          .runs_on = [](const cudaDeviceProp& device) { return device.major == 9; },
          .supports = Supports,
          .tiling = TilingFor,
          .launch = Launch};
}

}  // namespace attnd::hopper
