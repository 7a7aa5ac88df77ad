// Prefix sums over a block's threads.
#pragma once

#include "kernels/gpu/kernels/portable.cuh"

namespace attnd::gpu {

struct PrefixSum {
  uint32_t before;  // Of the threads before this one.
  uint32_t total;
};

// It lies in shared memory.
template <int Threads>
class BlockScan {
 public:
  // All threads call it, and it has one barrier. Another must come before the next call.
  __device__ __forceinline__ PrefixSum Sum(uint32_t own) {
    const int lane = threadIdx.x % kWarpLanes;
    const int warp = threadIdx.x / kWarpLanes;
    uint32_t so_far = own;
#pragma unroll
    for (int step = 1; step < kWarpLanes; step *= 2) {
      const uint32_t earlier = FromLane(so_far, (lane - step) & (kWarpLanes - 1));
      if (lane >= step) so_far += earlier;
    }
    if (lane == kWarpLanes - 1) totals_[warp] = so_far;
    __syncthreads();
    const uint32_t total = lane < kWarps ? totals_[lane] : 0;
    return {so_far - own + SumOfLanes(lane < warp ? total : 0), SumOfLanes(total)};
  }

 private:
  static constexpr int kWarps = Threads / kWarpLanes;

  uint32_t totals_[kWarps];
};

}  // namespace attnd::gpu
