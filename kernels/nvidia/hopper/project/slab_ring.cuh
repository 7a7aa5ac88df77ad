// The ring through which a tile's operands pass, a slab of 64 inputs at a time.
#pragma once

#include "kernels/nvidia/common/tma.cuh"
#include "kernels/nvidia/hopper/project/products.cuh"
#include "kernels/nvidia/hopper/project/tiles.h"

namespace attnd::hopper {

inline constexpr int kMostStages = 16;

// A stage has the tall operand's rows and then the other's. The last warpgroup may read past its
// operand and up to 2 KiB past the ring, which makes sums that nothing uses.
ATTND_SHARED int StageBytes(int height, int width) { return (height + width) * kPieceRowBytes; }

// Shared memory starts with these, and the stages follow.
struct alignas(1024) SlabBarriers {
  Barrier filled[kMostStages];
  Barrier emptied[kMostStages];
  Barrier received[kMostWidth / kWarpRows];  // For each warp, the sums of a cluster's other blocks.
};

// One thread's place in the ring. A thread either loads or multiplies.
template <int Width>
class SlabRing {
 public:
  __device__ __forceinline__ SlabRing(char* memory, int height, int stages)
      : barriers_(*reinterpret_cast<SlabBarriers*>(memory)),
        start_(memory + sizeof(SlabBarriers)),
        height_(height),
        stages_(stages) {}

  __device__ __forceinline__ SlabBarriers& barriers() const { return barriers_; }
  __device__ __forceinline__ char* end() const {
    return start_ + stages_ * StageBytes(height_, Width);
  }

  // Waits until the next stage is empty, and calls send(tall rows, other rows, barrier) for copies
  // of `bytes` in all.
  template <typename Send>
  __device__ __forceinline__ void Fill(uint32_t bytes, Send send) {
    Barrier& filled = barriers_.filled[stage_];
    char* tall = start_ + kChunkBytes * chunk_;
    barriers_.emptied[stage_].Wait(parity_ ^ 1);
    filled.ArriveAndExpect(bytes);
    send(tall, tall + height_ * kPieceRowBytes, filled);
    Advance();
  }

  // Sums the products of the next `slabs` stages, and adds them to `sums` if `add`. A narrow
  // tile's pace is that of this loop's own instructions, so it has no branch.
  template <typename T>
  __device__ __forceinline__ void Multiply(Fragment<Width>& sums, int warp, int slabs, bool add) {
    const Descriptor tall(start_ + warp / 4 * kGroupRows * kPieceRowBytes, 0);
    const Descriptor wide(start_ + height_ * kPieceRowBytes, 0);
    const bool elected = ElectOne();
    int before = 0;
    __builtin_assume(slabs > 0);
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
      __builtin_assume(chunk_ < kMostSharedBytes / kChunkBytes);
      barriers_.filled[stage_].Wait(parity_);
      BeginProducts();
#pragma unroll
      for (int chunk = 0; chunk < kPieceRowBytes / kChunkBytes; chunk += 2) {
        const uint32_t offset = kChunkBytes * (chunk_ + chunk);
        MultiplyRows<T>(sums, tall.At(offset), wide.At(offset), add || slab > 0 || chunk > 0);
      }
      CommitProducts();
      Barrier& emptied = barriers_.emptied[before];
      before = stage_;
      Advance();
      AwaitProducts<1>();
      if (elected && slab > 0) emptied.Arrive();
    }
    AwaitProducts<0>(sums);
    if (elected) barriers_.emptied[before].Arrive();
  }

 private:
  static constexpr int kChunkBytes = 16;  // The unit of a descriptor's address.

  __device__ __forceinline__ void Advance() {
    chunk_ += StageBytes(height_, Width) / kChunkBytes;
    if (++stage_ == stages_) stage_ = 0, chunk_ = 0, parity_ ^= 1;
  }

  SlabBarriers& barriers_;
  char* const start_;
  const int height_;
  const int stages_;
  int stage_ = 0;
  uint32_t chunk_ = 0;  // Where the stage starts.
  uint32_t parity_ = 0;
};

// Returns launch(T(), std::integral_constant<int, width>()), for the projection's type T and a
// width among Least, Least + Step, ... Most.
template <int Least, int Most, int Step, typename Launch>
cudaError_t WithTypeAndWidth(DType dtype, int width, Launch launch) {
  if constexpr (Least > Most) {
    return cudaErrorInvalidValue;
  } else {
    if (width != Least) return WithTypeAndWidth<Least + Step, Most, Step>(dtype, width, launch);
    constexpr std::integral_constant<int, Least> kWidth;
    return dtype == DType::kF16 ? launch(__half(), kWidth) : launch(__nv_bfloat16(), kWidth);
  }
}

}  // namespace attnd::hopper
