// A warp's index keys, on their way from the pages to the left operand of a product.
#pragma once

#include "kernels/gpu/kernels/select/launch.h"
#include "kernels/nvidia/common/ptx/mma.cuh"
#include "kernels/nvidia/common/ptx/quantized.cuh"
#include "kernels/nvidia/common/tma.cuh"
#include "kernels/nvidia/hopper/warpgroup.h"

namespace attnd::hopper::select {

inline constexpr int kDim = 128;
inline constexpr int kDimSteps = kDim / 16;

// The row, among the warp's 16, that a lane looks up and in the end has the score of.
__device__ __forceinline__ int OwnRow() { return cuda::RowOf(cuda::LaneIndex() % 2); }
__device__ __forceinline__ int LaneOfRow(int row) { return row % 8 * 4 + row / 8; }

// Room for two steps of one-byte keys, or one of two-byte keys. A step's room is free again once it
// is in registers.
struct RingMemory {
  char pieces[2][kWarpRows * kPieceRowBytes];
  float scales[2][32];  // Of each lane's own row.
};

struct Keys {
  // Widened keys have each 16 elements in this order: 0 1 4 5 8 9 12 13, and then the others.
  uint32_t steps[kDimSteps][4];
  float scale;  // Of the lane's own row. A fixed one is left out, as it changes no order.
};

// No warp waits for another's copies. The whole warp makes every call.
template <DType Stored>
class KeyRing {
 public:
  static constexpr bool kWidens = IsQuantized(Stored);

  // Starts to load the keys from `first` on, and those a step of the block later, and so on.
  __device__ __forceinline__ KeyRing(const gpu::Arguments& arguments, const gpu::ScoreItem& item,
                                     int32_t first, RingMemory& memory)
      : arguments_(arguments),
        item_(item),
        memory_(memory),
        pieces_(InOwnRegister(SharedAddress(memory.pieces))),
        key_(first + OwnRow()) {
    Place places[kStages];
#pragma unroll
    for (Place& place : places) place = LookUp();
    ahead_ = LookUp();
#pragma unroll
    for (const Place place : places) Copy(place);
  }

  __device__ __forceinline__ ~KeyRing() { cuda::AwaitOwnCopies<0>(); }

  __device__ __forceinline__ Keys Next() {
    const int lane = cuda::LaneIndex();
    cuda::AwaitOwnCopies<kStages - 1>();
    __syncwarp();
    Keys keys;
    uint32_t stored[4 * kPieces][4];
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) {
      const uint32_t offset = SwizzledOffset(lane % 16, i % 4 * 2 + lane / 16);
      cuda::LoadMatrices<false>(stored[i], memory_.pieces[stage_ + i / 4] + offset);
    }
    keys.scale = has_scales() ? memory_.scales[stage_][lane] : 1;
    __syncwarp();
    Copy(ahead_);
    ahead_ = LookUp();
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        if constexpr (kWidens) {
          const uint2 pairs = cuda::WidenToF16<Stored, false>(stored[i][part]);
          keys.steps[2 * i + part / 2][part % 2] = pairs.x;
          keys.steps[2 * i + part / 2][part % 2 + 2] = pairs.y;
        } else {
          keys.steps[i][part] = stored[i][part];
        }
      }
    }
    return keys;
  }

 private:
  static constexpr int kPieces = kWidens ? 1 : 2;  // Of one step.
  static constexpr int kStages = 2 / kPieces;

  // Page and token stay apart until the copy, so that nothing waits for the table before then.
  struct Place {
    int32_t page;  // -1 for a key that is not to be read.
    int32_t token;
  };

  // ptxas 13.0 makes an illegal instruction of a copy that has a cache policy, if part of its
  // target's address is in a uniform register. It cannot see through this.
  static __device__ __forceinline__ uint32_t InOwnRegister(uint32_t address) {
    const int lane = cuda::LaneIndex();
    return __shfl_xor_sync(cuda::kWholeWarp, address ^ lane, 1) ^ lane ^ 1;
  }

  __device__ __forceinline__ bool has_scales() const {
    return kWidens && arguments_.scaling == Scaling::kByToken;
  }

  __device__ __forceinline__ Place LookUp() {
    const KeyLayout& layout = arguments_.layout;
    const uint32_t page = static_cast<uint32_t>(key_) / layout.page_size;
    Place place{-1, key_ - static_cast<int32_t>(page) * layout.page_size};
    if (key_ >= item_.keys.begin && key_ < item_.keys.end) {
      place.page = __ldg(layout.pages + (item_.sequence.first_page + page));
    }
    key_ += gpu::kScoreStep;
    return place;
  }

  // Rows that are not read, and elements past a key's end, become zeros.
  __device__ __forceinline__ void Copy(Place place) {
    constexpr uint32_t kNone = ~0U;
    const int lane = cuda::LaneIndex();
    const CacheLayer& cache = arguments_.caches[item_.sequence.cache];
    const uint32_t own =
        place.page < 0 ? kNone : arguments_.layout.VectorAt(place.page, place.token, 0);
    const uint32_t bytes = arguments_.key_dim * kPieces;
    const uint64_t policy = cuda::CachePolicy(item_.queries == item_.sequence.queries);
    const char* start = static_cast<const char*>(cache.k) + lane % 8 * 16;
#pragma unroll
    for (int top = 0; top < kWarpRows; top += 4) {
      const int row = top + lane / 8;
      const uint32_t vector = __shfl_sync(cuda::kWholeWarp, own, LaneOfRow(row));
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        cuda::CopyOrClear(
            pieces_ + (stage_ + piece) * sizeof(memory_.pieces[0]) + SwizzledOffset(row, lane % 8),
            start + uint64_t{vector} * bytes + piece * kPieceRowBytes,
            vector != kNone && piece * kPieceRowBytes + lane % 8 * 16 < bytes, policy);
      }
    }
    if (has_scales()) {
      cuda::CopyOrClearFloat(&memory_.scales[stage_][lane], cache.k_scales + own, own != kNone);
    }
    cuda::CommitCopies();
    stage_ = (stage_ + 1) % kStages;
  }

  const gpu::Arguments& arguments_;
  const gpu::ScoreItem& item_;
  RingMemory& memory_;
  const uint32_t pieces_;
  int32_t key_;  // The next that this lane looks up.
  Place ahead_;
  uint32_t stage_ = 0;  // The oldest.
};

}  // namespace attnd::hopper::select
