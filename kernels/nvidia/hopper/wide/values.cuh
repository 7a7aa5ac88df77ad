// The two warpgroups that multiply the probabilities by V.
#pragma once

#include "kernels/nvidia/hopper/wgmma.cuh"
#include "kernels/nvidia/hopper/wide/output.cuh"
#include "kernels/nvidia/hopper/wide/quantized.cuh"

namespace attnd::hopper::wide {

// A warpgroup's half of the output. With 512 threads, no one instruction may have that many
// registers, so it is in two quarters.
template <typename S>
class Values {
 public:
  __device__ __forceinline__ Values(const Rows<S>& own, int first_column)
      : own_(own), first_column_(first_column) {}

  __device__ __forceinline__ void Run() {
    Block<S>& block = own_.block;
    const Schedule schedule(own_.arguments, own_.job.item);
    const uint32_t first_tile = own_.first_tile();
    const Descriptor probabilities(block.probabilities, 0);
    const Descriptor buffers(block.buffers[0] + first_column_ * kKeys * 2, kPieceBytes);
    if (kHasUnits<S>) FindLargestScales(own_);
    WidenUpTo(schedule, schedule.ValueUse(0) + S::kStages - 1);
    volatile float total[2 * kSums];
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) sum(i) = 0;
#pragma unroll 1
    for (int32_t tile = 0; tile < schedule.tiles; ++tile) {
      const uint32_t use = first_use_ + schedule.ValueUse(tile);
      const int stage = Ring<2>::StageOf(first_tile + tile);
      block.probability_ring.AwaitFull(first_tile + tile);
      if (!schedule.v_in_k) block.tile_ring.AwaitFull(use);
      FenceForCopies();
      Rescale(block.decays[stage][own_.Quad()]);
      Add(probabilities.After(stage * kKeys * 2),
          buffers.After(block.tile_ring.StageOf(use) * sizeof(block.buffers[0])));
      WidenUpTo(schedule, schedule.ValueUse(tile) + S::kStages);
      AwaitProducts<0>(quarters_[0]);
      Pin(quarters_[1]);
      block.template Release<kValueWarps>(use);
      block.probability_ring.Release(first_tile + tile);
      const bool last = tile == schedule.tiles - 1;
      if (tile >= kTilesPerSum && (tile % kTilesPerSum == 0 || last)) {
        Carry(total, tile == kTilesPerSum, last);
      }
    }
    if (kHasUnits<S>) {
      const float unit = UnitOf(block, true).value();
#pragma unroll
      for (int i = 0; i < 2 * kSums; ++i) sum(i) *= unit;
    }
    Output<S>(own_, first_column_, quarters_).Store();
  }

 private:
  static constexpr int kColumns = kQuarterColumns;
  static constexpr int kSums = kColumns / 2;
  // Tensor cores truncate as they add, so every 64K keys the output moves to a total.
  static constexpr int32_t kTilesPerSum = (64 << 10) / kKeys;

  // Sum i belongs to the thread's row i / 2 % 2.
  __device__ __forceinline__ float& sum(int i) { return quarters_[i / kSums].values[i % kSums]; }

  // Fills the ring's uses before `end` from a quantized cache.
  __device__ __forceinline__ void WidenUpTo(const Schedule& schedule, uint32_t end) {
    if constexpr (S::kQuantized) {
      const int32_t uses = min(end, schedule.uses());
#pragma unroll 1
      for (; widened_ < uses; ++widened_) {
        Widen(own_, first_column_ > 0, widened_, schedule.IsValues(widened_));
      }
    }
  }

  __device__ __forceinline__ void Rescale(float2 decays) {
    const float decay[2] = {decays.x, decays.y};
    if (!__any_sync(cuda::kWholeWarp, decay[0] != 1 || decay[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) sum(i) *= decay[i / 2 % 2];
    total_decay_[0] *= decay[0];
    total_decay_[1] *= decay[1];
  }

  __device__ __forceinline__ void Add(Descriptor probabilities, Descriptor values) {
    Pin(quarters_[0]);
    Pin(quarters_[1]);
    BeginProducts();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Multiply<typename S::T, kByRow>(quarters_[i], probabilities.At(2 * key),
                                        values.At(i * kColumns * kKeys * 2 + key * kPieceRowBytes));
      }
    }
    CommitProducts();
  }

  // The last Carry leaves the whole total in the output.
  __device__ __forceinline__ void Carry(volatile float* total, bool first, bool last) {
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) {
      const float whole = first ? sum(i) : fmaf(total[i], total_decay_[i / 2 % 2], sum(i));
      total[i] = whole;
      sum(i) = last ? whole : 0;
    }
    total_decay_[0] = total_decay_[1] = 1;
  }

  const Rows<S>& own_;
  const int first_column_;
  const uint32_t first_use_ = own_.first_use();
  int32_t widened_ = 0;  // Uses of the ring.
  float total_decay_[2] = {1, 1};
  Fragment<kColumns> quarters_[2];
};

}  // namespace attnd::hopper::wide
