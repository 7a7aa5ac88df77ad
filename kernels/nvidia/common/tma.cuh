// Hopper's barriers and tensor copies.
#pragma once

#include <cstdint>

#include "kernels/nvidia/common/ptx/copies.cuh"
#include "kernels/nvidia/common/tensor_map.h"

namespace attnd::hopper {

using cuda::SharedAddress;

inline constexpr int kMostSharedBytes = 227 * 1024;  // The limit for one block.

// An mbarrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
class Barrier {
 public:
  __device__ __forceinline__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  __device__ __forceinline__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ __forceinline__ void ArriveFor(uint32_t arrivals) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  // Has no branch, which would make the products around it wait for each other.
  __device__ __forceinline__ void ArriveIf(bool now) {
    asm volatile(
        "{ .reg .pred now; setp.ne.b32 now, %1, 0; @now mbarrier.arrive.shared::cta.b64 _, [%0]; "
        "}" ::"r"(address()),
        "r"(int{now})
        : "memory");
  }
  // Keeps the phase from ending until this thread's cp.async copies are in. It is no arrival.
  __device__ __forceinline__ void ExpectOwnCopies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Arrives at the same barrier in block `rank` of the cluster.
  __device__ __forceinline__ void ArriveIn(uint32_t rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  __device__ __forceinline__ void ArriveAndExpect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  __device__ __forceinline__ void Expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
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

// True in one lane of the whole warp. Unlike a test of the lane, it tells ptxas so, which then
// issues a copy under it with no loop over the lanes.
__device__ __forceinline__ bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Makes this thread's writes to shared memory visible to the copy engine.
__device__ __forceinline__ void FenceForCopies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Rows of a matrix in shared memory, as TMA and wgmma lay them out: pieces of [Rows][128 bytes], in
// which a row's 16-byte chunks are permuted by its number.
inline constexpr int kPieceRowBytes = 128;

__device__ __forceinline__ uint32_t SwizzledOffset(int row, int chunk) {
  return row * kPieceRowBytes + (chunk ^ row % 8) * 16;
}

// The coordinates of a box in dimensions 1 to 3 of a row map or a folded map. See tensor_map.h.
using BoxPlace = int3;

// The box whose first row is `first`, less its last `clip` rows, or its first if `clip` is
// negative.
__device__ __forceinline__ BoxPlace RowBox(int32_t first, int box_rows, int clip, int32_t head) {
  return {clip, head, first + box_rows - clip};
}

// The first `count` rows from `first` on.
__device__ __forceinline__ BoxPlace FoldedBox(int32_t first, int box_rows, int count,
                                              int32_t first_head) {
  return {first_head, box_rows - count, first + count};
}

// Loads a box of each piece of a matrix, and counts its bytes at a barrier that expects them.
template <int PieceRows, int Dim>
__device__ __forceinline__ void SendRows(uint32_t to, const CUtensorMap& map, BoxPlace place,
                                         Barrier& barrier) {
#pragma unroll
  for (int column = 0; column < Dim; column += kSwizzleElements) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to + column * PieceRows * 2),
        "l"(&map), "r"(column), "r"(place.x), "r"(place.y), "r"(place.z), "r"(barrier.address())
        : "memory");
  }
}

// Loads `count` rows of one head, followed by zeros, for both blocks of a cluster, and arrives at
// `barrier`. Each block loads half of the pieces and sends them to both.
template <int BoxRows, int Dim>
__device__ __forceinline__ void LoadRowsForPair(void* boxes, const CUtensorMap& map, int32_t first,
                                                int32_t count, int32_t head, Barrier& barrier) {
  barrier.ArriveAndExpect(BoxRows * Dim * 2);
#pragma unroll
  for (int own = 0; own < Dim / 2; own += kSwizzleElements) {
    const int column = blockIdx.x % 2 * (Dim / 2) + own;
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(SharedAddress(boxes) +
                                                                            column * BoxRows * 2),
        "l"(&map), "r"(column), "r"(BoxRows - count), "r"(head), "r"(first + count),
        "r"(barrier.address()), "h"(uint16_t{3})
        : "memory");
  }
}

// Copies bytes that already have their layout, and counts them at a barrier that expects them.
__device__ __forceinline__ void SendBytes(void* to, const void* from, uint32_t bytes,
                                          Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(SharedAddress(to)),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// The same for bytes that only this block reads, and only once.
__device__ __forceinline__ void StreamBytes(void* to, const void* from, uint32_t bytes,
                                            Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(to)),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(cuda::CachePolicy(true))
      : "memory");
}

// SendBytes for a box of a matrix. What lies outside the matrix is zeros.
__device__ __forceinline__ void SendBox(void* to, const CUtensorMap& map, int32_t column,
                                        int32_t row, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address())
      : "memory");
}

// Loads bytes that already have their layout. The barrier's phase waits for them.
__device__ __forceinline__ void LoadBytes(void* to, const void* from, uint32_t bytes,
                                          Barrier& barrier) {
  barrier.Expect(bytes);
  SendBytes(to, from, bytes, barrier);
}

// Writes to the address `to` in block `rank`, and counts the bytes at that block's `barrier`.
__device__ __forceinline__ void SendFour(float4* to, const float* four, Barrier& barrier,
                                         uint32_t rank) {
  asm volatile(
      "{ .reg .b32 to, twin; mapa.shared::cluster.u32 to, %0, %2;\n"
      "mapa.shared::cluster.u32 twin, %1, %2;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, "
      "[twin]; }" ::"r"(SharedAddress(to)),
      "r"(barrier.address()), "r"(rank), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
      : "memory");
}

// What lies outside the matrix is dropped.
__device__ __forceinline__ void StoreBox(const void* box, const CUtensorMap& map, int32_t column,
                                         int32_t row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(SharedAddress(box)),
      "l"(&map), "r"(column), "r"(row)
      : "memory");
}

// Both addresses and the size are multiples of 16.
__device__ __forceinline__ void StoreBytes(void* to, const void* from, uint32_t bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(SharedAddress(from)), "r"(bytes)
      : "memory");
}

// Waits until all but this thread's last `Pending` stores have read their boxes.
template <int Pending = 0>
__device__ __forceinline__ void AwaitStores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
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
