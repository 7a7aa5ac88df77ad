// How a block takes one item after another. The loads of the next, Q first, run under the last
// tiles of this one.
#pragma once

#include "kernels/gpu/kernels/places.h"
#include "kernels/nvidia/common/tickets.cuh"
#include "kernels/nvidia/hopper/wide/block.cuh"

namespace attnd::hopper::wide {

// It reads nothing that the previous kernel writes.
__device__ __forceinline__ void Fetch(Job& job, const cuda::Arguments& arguments, uint32_t ticket) {
  job.present = ticket < arguments.item_count;
  if (!job.present) return;
  const WorkItem item = arguments.items[ticket];
  job.item = item;
  job.sequence = arguments.sequences[item.sequence];
}

// One thread calls it.
template <typename S>
__device__ __forceinline__ void FetchFirst(Job& job, const cuda::Arguments& arguments) {
  job.first_use = kQueryUses;
  job.first_tile = 0;
  Fetch(job, arguments, S::kPersistent ? cuda::FirstTicket(arguments) : blockIdx.x / S::kBlocks);
}

// One warp calls it for each job in turn. The first has been fetched.
template <typename S>
__device__ __forceinline__ void Publish(Block<S>& block, const cuda::Arguments& arguments,
                                        uint32_t index) {
  Job& job = block.jobs[index % 2];
  Barrier& filled = block.job_ring.AwaitEmpty(index);
  if (index > 0) {
    const Job& last = block.jobs[1 - index % 2];
    const Schedule before(arguments, last.item);
    if (cuda::LaneIndex() == 0) {
      job.first_use = last.first_use + before.uses() + kQueryUses;
      job.first_tile = last.first_tile + before.tiles;
      Fetch(job, arguments, cuda::NextTicket(arguments, job.first_tile / kStepTiles + index));
    }
  }
  if (cuda::LaneIndex() == 0 && job.present && arguments.lists.keys != nullptr) {
    job.list = arguments.lists.KeysOf(job.sequence, job.item);
    cuda::Prefetch(job.list + job.item.keys.begin);
    gpu::NarrowToList(arguments, job.item, job.sequence);
  }
  __syncwarp();
  filled.Arrive();
}

// Every thread calls it. `warp` counts within the block.
template <bool Loads, typename S, typename Work>
__device__ __forceinline__ void ForEachJob(Block<S>& block, const cuda::Arguments& arguments,
                                           int warp, Work work) {
#pragma unroll 1
  for (uint32_t index = 0;; ++index) {
    if (Loads && warp == 0) Publish(block, arguments, index);
    Job& job = block.AwaitJob(index);
    if (S::kPersistent && !cuda::Uniform(job.present)) return;
    work(Rows<S>{block, arguments, job, index, warp % 4});
    if (!S::kPersistent) return;
    __syncwarp();
    block.job_ring.Release(index);
  }
}

}  // namespace attnd::hopper::wide
