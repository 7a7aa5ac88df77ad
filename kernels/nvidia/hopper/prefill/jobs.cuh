// Two of the warps that feed the prefill kernels: one takes items, and one loads their Q.
#pragma once

#include "kernels/nvidia/common/tickets.cuh"
#include "kernels/nvidia/common/widen.h"
#include "kernels/nvidia/hopper/prefill/pipeline.cuh"

namespace attnd::hopper {

// The next item is taken when this many key tiles are left to load. That is early enough to hide
// the ticket, the item and its Q, and late enough that blocks end together.
inline constexpr int kLookaheadTiles = 2;

__device__ __forceinline__ bool ReadsPages(const cuda::Arguments& arguments) {
  return arguments.layout.page_size > 0 && !arguments.packed.tile_offsets;
}

template <typename S>
__device__ __forceinline__ void Describe(Job& job, const cuda::Arguments& arguments) {
  const WorkItem& item = job.item;
  const int32_t* packed = arguments.packed.tile_offsets;
  // Packed fp8 tiles have fixed boundaries, and a box must not cross a page's edge.
  const int32_t alignment = S::kFp8 ? S::kKeys : (ReadsPages(arguments) ? kPageBoxRows : 1);
  job.first_key = item.keys.size() > 0 ? item.keys.begin & -alignment : item.keys.begin;
  job.tiles = max(1, CeilDiv(item.keys.end - job.first_key, S::kKeys));
  job.key_row = packed ? packed[item.sequence] * cuda::Packed::kKeys : job.sequence.key_row;
  job.rows = item.rows();
  job.first_vector =
      int64_t{job.sequence.query_row + item.first_query} * arguments.q_heads + item.first_head;
  if constexpr (S::kModified) {
    const cuda::ItemScales scales = cuda::ScalesOf(arguments, item);
    job.scale = scales.score;
    job.cap = PolynomialSoftcap(job.scale, arguments.softcap, arguments.alibi_slopes != nullptr);
    job.value_scale = scales.value;
  } else {
    job.value_scale = arguments.value_scales ? arguments.value_scales[item.kv_head] : 1;
  }
}

// Run by a whole warp.
template <typename S>
__device__ __forceinline__ void ProduceJobs(Pipeline<S>& pipeline, const cuda::Arguments& arguments,
                                            const Folding& folding) {
  const int lane = cuda::LaneIndex();
  uint32_t ticket = pipeline.first_ticket;
  uint32_t steps = 0;
  for (uint32_t index = 0;; ++index) {
    Job& job = pipeline.jobs[index % kJobs];
    Barrier& ready = pipeline.job_ring.AwaitEmpty(index);
    if (ticket >= arguments.item_count) {
      if (lane == 0) job.tiles = 0;
      ready.Arrive();
      return;
    }
    if (lane == 0) {
      job.item = arguments.items[ticket];
      job.sequence = arguments.sequences[job.item.sequence];
      Describe<S>(job, arguments);
    }
    __syncwarp();
    if (lane < S::kConsumers) {
      const int32_t last_query = job.QueryOf(lane * kGroupRows + kGroupRows - 1, folding);
      const int32_t end = arguments.visibility.KeysOf(job.sequence, last_query).end;
      job.last_keys[lane] =
          min(end, job.item.keys.end) - job.first_key - (job.tiles - 1) * S::kKeys;
    }
    ready.Arrive();

    steps += cuda::StepsOf(job.item, S::kKeys);
    // All lanes wait. One alone would spin, and take issue slots from the consumers.
    pipeline.job_wanted.Wait(index % 2);
    if (lane == 0) ticket = cuda::NextTicket(arguments, steps);
    ticket = __shfl_sync(cuda::kWholeWarp, ticket, 0);
  }
}

// Run by a whole warp.
template <typename S>
__device__ __forceinline__ void ProduceQueries(Pipeline<S>& pipeline,
                                               const cuda::Arguments& arguments,
                                               const TensorMaps& maps) {
  constexpr int kChunks = S::kKeyStageDim / 8;
  const int lane = cuda::LaneIndex();
  const int box_queries = S::kRows / maps.folding.heads;
  const int box_rows = box_queries * maps.folding.heads;
  // A warp picks its path through the softmax by vote, so the rows that no box fills are cleared.
  for (int i = box_rows * kChunks + lane; i < S::kRows * kChunks; i += 32) {
    for (int stage = 0; stage < pipeline.kQueryStages; ++stage) {
      *reinterpret_cast<uint4*>(pipeline.QueryChunk(stage, i / kChunks, i % kChunks)) = {};
    }
  }
  FenceForCopies();
  for (uint32_t index = 0;; ++index) {
    const Job& job = pipeline.AwaitJob(index);
    if (job.tiles == 0) return;
    Barrier& filled = pipeline.query_ring.AwaitEmpty(index);
    if (ElectOne()) {
      filled.ArriveAndExpect(box_rows * S::kKeyStageDim * 2);
      SendRows<S::kRows, S::kKeyStageDim>(
          SharedAddress(pipeline.QueryChunk(index, 0, 0)), maps.q,
          FoldedBox(job.sequence.query_row + job.item.first_query, box_queries, job.item.queries,
                    job.item.first_head),
          filled);
    }
#pragma unroll 1
    for (int row = lane; row < S::kRows; row += 32) {
      pipeline.row_keys[index % 2][row] =
          arguments.visibility.KeysOf(job.sequence, job.QueryOf(row, maps.folding));
    }
    filled.Arrive();
    __syncwarp();
    if (lane == 0) pipeline.job_ring.Release(index);
  }
}

}  // namespace attnd::hopper
