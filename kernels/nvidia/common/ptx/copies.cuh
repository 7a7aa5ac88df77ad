// Asynchronous copies of 16 bytes a thread into shared memory. Unlike TMA, they can gather rows.
#pragma once

#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::cuda {

// Starts a copy, or writes zeros and reads nothing.
__device__ __forceinline__ void CopyOrClear(uint32_t to, const void* from, bool copy) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(copy ? 16 : 0)
               : "memory");
}

// The same for one float.
__device__ __forceinline__ void CopyOrClearFloat(float* to, const float* from, bool copy) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(to)), "l"(from),
               "r"(copy ? 4 : 0)
               : "memory");
}

__device__ __forceinline__ void Prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Tells L2 whether lines will be read again.
__device__ __forceinline__ uint64_t CachePolicy(bool once) {
  uint64_t policy;
  if (once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void CopyOrClear(uint32_t to, const void* from, bool copy,
                                            uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
      "l"(from), "r"(copy ? 16 : 0), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until all but this thread's last `Pending` groups of copies have arrived.
template <int Pending>
__device__ __forceinline__ void AwaitOwnCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace attnd::cuda
