// Hopper's barriers and tensor copies.
#pragma once

#include <cstdint>

#include "kernels/cuda/fragment.cuh"
#include "kernels/hopper/tensor_map.h"

namespace attnd::hopper {

using cuda::SharedAddress;

// An mbarrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
class Barrier {
 public:
  __device__ __forceinline__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  __device__ __forceinline__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ __forceinline__ void ArriveAndExpect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended already.
  __device__ __forceinline__ void Wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  __device__ __forceinline__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// The barriers of a ring of buffers. Producer and consumers each count the uses, from 0.
template <int Stages>
struct Ring {
  Barrier filled[Stages];
  Barrier emptied[Stages];

  static __device__ __forceinline__ uint32_t StageOf(uint32_t use) { return use % Stages; }
  static __device__ __forceinline__ uint32_t ParityOf(uint32_t use) { return use / Stages % 2; }

  __device__ __forceinline__ void Init(int fillers, int emptiers) {
    for (int stage = 0; stage < Stages; ++stage) {
      filled[stage].Init(fillers);
      emptied[stage].Init(emptiers);
    }
  }
  // Returns the barrier that tells consumers when the stage is full.
  __device__ __forceinline__ Barrier& AwaitEmpty(uint32_t use) {
    emptied[StageOf(use)].Wait(ParityOf(use) ^ 1);
    return filled[StageOf(use)];
  }
  __device__ __forceinline__ void AwaitFull(uint32_t use) {
    filled[StageOf(use)].Wait(ParityOf(use));
  }
  __device__ __forceinline__ void Release(uint32_t use) { emptied[StageOf(use)].Arrive(); }
};

// Makes this thread's writes to shared memory visible to the copy engine.
__device__ __forceinline__ void FenceForCopies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads `count` rows of one head, followed by zeros, and arrives at `barrier`. See tensor_map.h.
template <int BoxRows, int Dim>
__device__ __forceinline__ void LoadRows(void* box, const CUtensorMap& map, int32_t first,
                                         int32_t count, int32_t head, Barrier& barrier) {
  barrier.ArriveAndExpect(BoxRows * Dim * 2);
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(SharedAddress(box)),
      "l"(&map), "r"(0), "r"(BoxRows - count), "r"(head * (Dim / kSwizzleElements)),
      "r"(first + count), "r"(barrier.address())
      : "memory");
}

template <int BoxRows, int Dim>
__device__ __forceinline__ void StoreRows(const void* box, const CUtensorMap& map, int32_t first,
                                          int32_t count, int32_t head) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(SharedAddress(box)),
      "l"(&map), "r"(0), "r"(BoxRows - count), "r"(head * (Dim / kSwizzleElements)),
      "r"(first + count)
      : "memory");
}

// Waits until this thread's stores have read their boxes.
__device__ __forceinline__ void AwaitStores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Writes four 8 x 8 matrices. Lanes 8i to 8i + 7 give the row addresses of matrix i.
__device__ __forceinline__ void StoreMatrices(uint32_t row, uint32_t a, uint32_t b, uint32_t c,
                                              uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// Warpgroups take turns to issue products, so that one's softmax runs under another's product.
template <int Groups>
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int group) : group_(group) {
    if (group == Groups - 1) Pass();
  }
  __device__ __forceinline__ void Take() const {
    __syncwarp();
    asm volatile("bar.sync %0, 256;" ::"r"(1 + group_) : "memory");
  }
  __device__ __forceinline__ void Pass() const {
    __syncwarp();
    asm volatile("bar.arrive %0, 256;" ::"r"(group_ == Groups - 1 ? 1 : 2 + group_) : "memory");
  }
  // Takes the last pass, and keeps every warp alive until the barrier has counted it.
  __device__ __forceinline__ void End() const {
    if (group_ == 0) Take();
    asm volatile("bar.sync %0, %1;" ::"n"(1 + Groups), "n"(128 * Groups) : "memory");
  }

 private:
  int group_;
};

}  // namespace attnd::hopper
