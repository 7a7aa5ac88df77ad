// A persistent block on each multiprocessor: one warpgroup loads, and two or three compute.
#pragma once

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
  if (threadIdx.x == 0) {
    PrefetchMap(maps.q);
    pipeline.Init();
    pipeline.first_ticket = cuda::FirstTicket(arguments);
  }
  __syncthreads();
  if (cuda::Uniform(pipeline.first_ticket) >= arguments.item_count) return;

  const int warp = cuda::Uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kConsumers == 3 ? 32 : 40));
    const auto produce = [&](auto producer, const CUtensorMap& map) {
      if constexpr (!S::kFp8) {
        if (ReadsPages(arguments)) return producer.Gather(map, maps.boxed_pages);
      }
      if (cuda::LaneIndex() == 0) producer.Copy(map);
    };
    if (warp == 0) ProduceJobs(pipeline, arguments, maps.q);
    if (warp == 1) produce(TileProducer<S, true>(pipeline, arguments), maps.k);
    if (warp == 2) produce(TileProducer<S, false>(pipeline, arguments), maps.v);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kConsumers == 3 ? 160 : 232));
    Consumer(pipeline, arguments, maps.out, warp - 4).Run();
  }
}

// Fills in the maps of Q and the output. Those of K and V are the caller's.
template <typename S, typename Consumer>
cudaError_t LaunchPrefill(const Problem& problem, const cuda::Arguments& arguments,
                          TensorMaps& maps, uint32_t blocks, cudaStream_t stream) {
  static_assert(sizeof(Pipeline<S>) <= kMostSharedBytes,
                "more shared memory than a block may have");
  const auto encode = [&](CUtensorMap& map, const void* tensor, int dim, int box_rows) {
    return EncodeRowMap(map, tensor, problem.query_rows(), problem.q_heads, dim, dim, box_rows);
  };
  for (const cudaError_t error :
       {encode(maps.q, arguments.q, problem.key_dim, S::kRows),
        encode(maps.out, arguments.out, problem.value_dim, kWarpRows),
        cuda::AllowSharedMemory<Prefill<S, Consumer>>(sizeof(Pipeline<S>))}) {
    if (error != cudaSuccess) return error;
  }
  Prefill<S, Consumer><<<blocks, kThreads<S>, sizeof(Pipeline<S>), stream>>>(arguments, maps);
  return cudaGetLastError();
}

}  // namespace attnd::hopper
