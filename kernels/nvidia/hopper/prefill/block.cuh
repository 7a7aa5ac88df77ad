// A persistent block on each multiprocessor: one warpgroup loads, and two or three compute.
#pragma once

#include "kernels/nvidia/common/ptx/overlap.cuh"
#include "kernels/nvidia/hopper/prefill/producer.cuh"

namespace attnd::hopper {

template <typename S>
inline constexpr int kThreads = (S::kConsumers + 1) * kGroupThreads;

template <typename S, typename Consumer>
__global__ __launch_bounds__(kThreads<S>,
                             1) void Prefill(const __grid_constant__ cuda::Arguments arguments,
                                             const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& pipeline = *reinterpret_cast<Pipeline<S>*>(memory);
  cuda::PrefetchTables(arguments);
  if (threadIdx.x == 0) {
    PrefetchMap(maps.q);
    pipeline.Init();
    pipeline.first_ticket = cuda::FirstTicket(arguments);
  }
  __syncthreads();
  if (cuda::Uniform(pipeline.first_ticket) >= arguments.item_count) return;
  cuda::AwaitPrevious();
  cuda::LetNextStart();

  if (cuda::Uniform(threadIdx.x / kGroupThreads) == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kConsumers == 3 ? 32 : 40));
    const auto produce = [&](auto producer, const KeyMaps& own) {
      if constexpr (!S::kFp8) {
        if (ReadsPages(arguments)) return producer.Gather(own, maps.boxed_pages);
      }
      if (cuda::LaneIndex() == 0) producer.Copy(own);
    };
    const int warp = cuda::Uniform(threadIdx.x / 32);
    if (warp == 0) return ProduceJobs(pipeline, arguments, maps.folding);
    if (warp == 1) return produce(TileProducer<S, true>(pipeline, arguments), maps.k);
    if (warp == 2) return produce(TileProducer<S, false>(pipeline, arguments), maps.v);
    ProduceQueries(pipeline, arguments, maps);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kConsumers == 3 ? 160 : 232));
    Consumer(pipeline, arguments, maps.folding, cuda::Uniform(threadIdx.x / 32 - 4)).Run();
  }
}

// Fills in the map of Q. Those of K and V are the caller's. `tiling` is the plan's.
template <typename S, typename Consumer>
cudaError_t LaunchPrefill(const Problem& problem, const Tiling& tiling,
                          const cuda::Arguments& arguments, TensorMaps& maps, uint32_t blocks,
                          cudaStream_t stream) {
  static_assert(sizeof(Pipeline<S>) <= kMostSharedBytes,
                "more shared memory than a block may have");
  const int32_t heads = tiling.HeadsPerItem(problem.group_size());
  maps.folding = Folding(heads, problem.q_heads);
  for (const cudaError_t error :
       {EncodeFoldedMap(maps.q, arguments.q, problem.query_rows(), problem.q_heads, problem.key_dim,
                        S::kRows / heads, heads),
        cuda::AllowSharedMemory<Prefill<S, Consumer>>(sizeof(Pipeline<S>))}) {
    if (error != cudaSuccess) return error;
  }
  return cuda::LaunchEarly<Prefill<S, Consumer>>(blocks, kThreads<S>, sizeof(Pipeline<S>), stream,
                                                 arguments, maps);
}

}  // namespace attnd::hopper
