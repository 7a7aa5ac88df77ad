// The warps that feed the prefill kernel: one takes items and loads Q, one loads K and one loads V.
#pragma once

#include "kernels/cuda/tickets.cuh"
#include "kernels/hopper/pipeline.cuh"

namespace attnd::hopper {

// The next item is taken when this many key tiles are left to load. That is early enough to hide
// the ticket, the item and its Q, and late enough that blocks end together.
inline constexpr int kLookaheadTiles = 3;

// Run by a whole warp.
template <typename S>
__device__ __forceinline__ void ProduceJobs(Pipeline<S>& pipeline, const cuda::Arguments& arguments,
                                            const CUtensorMap& q) {
  const int lane = cuda::LaneIndex();
  uint32_t ticket = pipeline.first_ticket;
  uint32_t steps = 0;
  for (uint32_t index = 0;; ++index) {
    Job<S::kRows>& job = pipeline.jobs[index % 2];
    Barrier& ready = pipeline.job_ring.AwaitEmpty(index);
    if (ticket >= arguments.item_count) {
      if (lane == 0) job.tiles = 0;
      ready.Arrive();
      return;
    }
    if (lane == 0) {
      job.item = arguments.items[ticket];
      job.sequence = arguments.sequences[job.item.sequence];
      LoadRows<S::kRows, S::kDim>(pipeline.queries[index % 2], q,
                                  job.sequence.query_row + job.item.first_query, job.item.queries,
                                  job.item.first_head, pipeline.queries_loaded[index % 2]);
      job.tiles = max(1, CeilDiv(job.item.keys.size(), kTileKeys));
      job.sink = arguments.sinks ? arguments.sinks[job.item.first_head] : kNoScore;
    }
    __syncwarp();
#pragma unroll 1
    for (int row = lane; row < S::kRows; row += 32) {
      const int32_t query = job.item.first_query + min(row, job.item.queries - 1);
      job.row_keys[row] = arguments.visibility.KeysOf(job.sequence, query).Within(job.item.keys);
    }
    ready.Arrive();

    if (lane == 0) {
      steps += cuda::StepsOf(job.item, kTileKeys);
      pipeline.job_wanted.Wait(index % 2);
      ticket = cuda::NextTicket(arguments, steps);
    }
    ticket = __shfl_sync(cuda::kWholeWarp, ticket, 0);
  }
}

// Run by one thread for K and one for V.
template <typename S, bool Keys>
__device__ __forceinline__ void ProduceTiles(Pipeline<S>& pipeline, const CUtensorMap& map) {
  auto& ring = Keys ? pipeline.key_ring : pipeline.value_ring;
  auto& stages = Keys ? pipeline.keys : pipeline.values;
  PrefetchMap(map);
  uint32_t use = 0;
  for (uint32_t index = 0;; ++index) {
    const Job<S::kRows>& job = pipeline.AwaitJob(index);
    const int32_t tiles = job.tiles;
    if (tiles == 0) return;
    const int32_t first = job.sequence.key_row + job.item.keys.begin;
    const int32_t keys = job.item.keys.size();
    const int32_t head = job.item.kv_head;
    pipeline.job_ring.Release(index);
#pragma unroll 1
    for (int32_t tile = 0; tile < tiles; ++tile, ++use) {
      if (Keys && tile == max(0, tiles - kLookaheadTiles)) pipeline.job_wanted.Arrive();
      Barrier& filled = ring.AwaitEmpty(use);
      if (keys == 0) {
        filled.Arrive();  // The stage keeps what it held, and the consumers discard their output.
      } else {
        LoadRows<kTileKeys, S::kDim>(stages[ring.StageOf(use)], map, first + tile * kTileKeys,
                                     min(kTileKeys, keys - tile * kTileKeys), head, filled);
      }
    }
  }
}

}  // namespace attnd::hopper
