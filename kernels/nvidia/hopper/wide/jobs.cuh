// How a block takes one item after another. The loads of the next, Q first, run under the last
// tiles of this one, and its scores under this one's output. A pair of blocks takes only one.
#pragma once

#include "kernels/nvidia/common/tickets.cuh"
#include "kernels/nvidia/hopper/wide/block.cuh"

namespace attnd::hopper::wide {

// One thread calls it. It reads nothing that the previous kernel writes.
__device__ __forceinline__ void Fetch(Job& job, const cuda::Arguments& arguments, uint32_t ticket) {
  job.present = ticket < arguments.item_count;
  if (!job.present) return;
  const WorkItem item = arguments.items[ticket];
  job.item = item;
  job.sequence = arguments.sequences[item.sequence];
}

// Ends the item where its resolved list does, which has passed the mask already.
__device__ __forceinline__ void KeepToList(Job& job, const gpu::ResolvedLists& lists) {
  job.list = lists.KeysOf(job.sequence, job.item);
  cuda::Prefetch(job.list + job.item.keys.begin);
  job.item.keys = lists.PlacesOf(job.sequence, job.item);
  job.sequence.mask_keys = 0;
}

// One warp calls it for each job in turn. The first has been fetched.
template <typename S>
__device__ __forceinline__ void Publish(Block<S>& block, const cuda::Arguments& arguments,
                                        uint32_t index) {
  Job& job = block.jobs[index % 2];
  const Job& last = block.jobs[1 - index % 2];
  Barrier& filled = block.job_ring.AwaitEmpty(index);
  const Schedule before(arguments, index == 0 ? job.item : last.item);
  if (cuda::LaneIndex() == 0) {
    job.first_use = kQueryUses + (index == 0 ? 0 : last.first_use + before.uses());
    job.first_stored = index == 0 ? 0 : last.first_stored + before.uses();
    job.first_tile = index == 0 ? 0 : last.first_tile + before.tiles;
    if (index > 0) {
      Fetch(job, arguments,
            S::kPaired ? arguments.item_count
                       : cuda::NextTicket(arguments, job.first_tile / kStepTiles + index));
    }
    if (job.present && arguments.lists.keys != nullptr) KeepToList(job, arguments.lists);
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
    block.job_ring.AwaitFull(index);
    Job& job = block.jobs[index % 2];
    if (!cuda::Uniform(job.present)) return;
    work(Rows<S>{block, arguments, job, Ring<2>::ParityOf(index), warp % 4});
    __syncwarp();
    block.job_ring.Release(index);
  }
}

}  // namespace attnd::hopper::wide
