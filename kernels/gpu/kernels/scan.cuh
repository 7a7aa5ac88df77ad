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
class alignas(16) BlockScan {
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
    PrefixSum sum{so_far - own, 0};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (i < warp) sum.before += totals_[i];
      sum.total += totals_[i];
    }
    return sum;
  }

 private:
  static constexpr int kWarps = Threads / kWarpLanes;

  uint32_t totals_[kWarps];
};

}  // namespace attnd::gpu
