// How blocks take items, and learn of a cancellation.
#pragma once

#include "kernels/cuda/launch.h"

namespace attnd::cuda {

// For one thread of a block. An index into the plan, or past its end when the block should exit.
// `steps` are those it has done.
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

}  // namespace attnd::cuda
