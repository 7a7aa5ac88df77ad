// How the blocks of a persistent kernel take items. One thread of a block calls these.
#pragma once

#include "kernels/cuda/launch.h"

namespace attnd::cuda {

// An index into the plan, or past its end when the block should exit. `steps` are those it has
// done.
__device__ __forceinline__ uint32_t NextTicket(const Arguments& arguments, uint32_t steps) {
  if (steps >= arguments.slice_steps) return arguments.item_count;
  return arguments.resident + atomicAdd(arguments.tickets, 1);
}

__device__ __forceinline__ uint32_t FirstTicket(const Arguments& arguments) {
  return blockIdx.x < arguments.resident ? blockIdx.x : NextTicket(arguments, 0);
}

}  // namespace attnd::cuda
