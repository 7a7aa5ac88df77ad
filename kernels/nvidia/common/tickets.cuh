// How blocks take items, and learn of a cancellation.
#pragma once

#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/ptx/copies.cuh"

namespace attnd::cuda {

// One thread of a block calls this. It returns an index into the plan, or past its end when the
// block should exit. `steps` counts the steps that the block has done.
__device__ __forceinline__ uint32_t NextTicket(const Arguments& arguments, uint32_t steps) {
  if (steps >= arguments.slice_steps) return arguments.item_count;
  return arguments.resident + atomicAdd(arguments.tickets, 1);
}

__device__ __forceinline__ uint32_t FirstTicket(const Arguments& arguments) {
  return blockIdx.x < arguments.resident ? blockIdx.x : NextTicket(arguments, 0);
}

__device__ __forceinline__ bool IsCancelled(const Arguments& arguments) {
  return arguments.cancellable && __ldcv(arguments.tickets) >= kCancelled;
}

// An item leads to its sequence, that to its pages, and those to its keys. The last layer's K and V
// have pushed these tables out of L2, so the first blocks each fetch a share.
__device__ __forceinline__ void PrefetchTables(const Arguments& arguments) {
  constexpr uint32_t kBlocks = 128;
  const uint32_t offset = (threadIdx.x * min(gridDim.x, kBlocks) + blockIdx.x) * 128;
  const auto fetch = [&](const void* table, int64_t bytes) {
    if (blockIdx.x < kBlocks && offset < bytes) Prefetch(static_cast<const char*>(table) + offset);
  };
  fetch(arguments.sequences, arguments.sequence_bytes);
  fetch(arguments.layout.pages, arguments.page_table_bytes);
  fetch(arguments.items, int64_t{arguments.item_count} * sizeof(WorkItem));
}

}  // namespace attnd::cuda
