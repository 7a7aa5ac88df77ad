// A score warp's rows of Q, most of which stay in its registers, and their product with K.
#pragma once

#include "kernels/nvidia/common/ptx/mma.cuh"
#include "kernels/nvidia/common/ptx/quantized.cuh"
#include "kernels/nvidia/hopper/gather.cuh"
#include "kernels/nvidia/hopper/wgmma.cuh"
#include "kernels/nvidia/hopper/wide/block.cuh"

namespace attnd::hopper::wide {

// A step of a product is 16 columns.
inline constexpr int kPieceSteps = kSwizzleElements / 16;

// Where a step starts in a matrix of that many rows.
__device__ __forceinline__ int StartOf(int step, int rows) {
  return step / kPieceSteps * rows * kPieceRowBytes + step % kPieceSteps * 32;
}

// The lane's offset for ldmatrix and stmatrix, in a warp's rows of such a matrix.
__device__ __forceinline__ int OffsetOf(int step, int rows, int warp) {
  const int lane = cuda::LaneIndex();
  return StartOf(step - step % kPieceSteps, rows) +
         (SwizzledOffset(warp * kWarpRows % rows + lane % 16, lane / 16) ^ step % kPieceSteps * 32);
}

// The load warps call it, or for a block's first job the score warps, which are idle then. Each
// copies eight rows into each of Q's uses of the ring.
template <typename S>
__device__ __forceinline__ void LoadQueries(const Rows<S>& own) {
  constexpr int kOwnRows = kKeys / kLoadWarps;
  const auto& [block, arguments, job, job_index, warp] = own;
  const uint32_t bytes = 2 * arguments.key_dim;
#pragma unroll 1
  for (int part = 0; part < kQueryUses; ++part) {
    const uint32_t use = own.first_use() - kQueryUses + part;
    const int first = own.FirstOfBlock() + part * kKeys + warp * kOwnRows;
    const uint32_t vector =
        cuda::QueryVectorOf(arguments, job.sequence, job.item, first + cuda::LaneIndex());
    Barrier& filled = block.tile_ring.AwaitEmpty(use);
    Gatherer<kKeys, S::kKeyDim>(block.Buffer(use), filled)
        .template Copy<kOwnRows>(warp * kOwnRows, {arguments.q, bytes, bytes}, vector,
                                 {0, job.item.rows() - first});
    // Nobody waits there for Q, but the ring's phases must go on.
    if (threadIdx.x % 128 == 0) filled.ArriveFor(block.kTileFillers);
  }
  job.queries_loaded.ExpectOwnCopies();
  job.queries_loaded.Arrive();
}

template <typename S>
class Queries {
 public:
  // The caller then releases Q's uses of the ring.
  __device__ __forceinline__ explicit Queries(const Rows<S>& own)
      : stored_(own.block.queries, 0),
        buffers_(own.block.buffers, 0),
        has_tail_(!S::kPaired && own.arguments.key_dim > kValueDim) {
    scales_[0] = scales_[1] = cuda::ScaleOf(own.arguments, own.job.item);
    own.job.queries_loaded.Wait(own.parity());
    // After this, the last job's products have read all of the rows in shared memory.
    if (S::kPersistent) Meet<kScoreMeeting, kScoreWarps>();
    Take(own, own.block.Buffer(own.first_use() - kQueryUses + own.warp / kStrips));
    FenceForCopies();
    Meet<kScoreMeeting, kScoreWarps>();
  }

  __device__ __forceinline__ void CountKeysIn(float unit) { scales_[0] *= unit; }

  // Turns a row's products into scores.
  __device__ __forceinline__ float scale(int row) const {
    return scales_[S::kTakesBothTypes ? row : 0];
  }

  // Commits the product with the tile in that stage. Few products can wait in line, so what should
  // run under them must lie between them: `after(step)` is called for each.
  template <typename Action>
  __device__ __forceinline__ void Multiply(Fragment<kKeys>& scores, uint32_t stage,
                                           Action after) const {
    const uint32_t keys = stage * sizeof(Block<S>::buffers[0]);
    // Without a tail of K, Q's zeros are multiplied by themselves.
    const uint32_t tail =
        has_tail_ ? keys + StartOf(kTailStep, kKeys)
                  : sizeof(Block<S>::buffers) + StartOf(kTailStep - kRegisterSteps, kRows);
    const Descriptor pieces = buffers_.After(keys);
    const Descriptor tail_piece = buffers_.After(tail);
    BeginProducts();
    hopper::Multiply<T, kByColumn, false>(scores, steps_[0], pieces.At(0));
    after(0);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      const uint64_t b = step < kTailStep ? pieces.At(StartOf(step, kKeys))
                                          : tail_piece.At(StartOf(step - kTailStep, kKeys));
      if (step < kRegisterSteps) {
        hopper::Multiply<T, kByColumn>(scores, steps_[step], b);
      } else {
        hopper::Multiply<T, kByColumn>(scores, stored_.At(StartOf(step - kRegisterSteps, kRows)),
                                       b);
      }
      after(step);
    }
    CommitProducts();
  }

 private:
  using T = typename S::T;
  static constexpr int kSteps = S::kKeyDim / 16;
  static constexpr int kRegisterSteps = kColumnsInRegisters / 16;
  static constexpr int kTailStep = kValueDim / 16;
  static_assert(offsetof(Block<S>, queries) == sizeof(Block<S>::buffers));

  // Moves the warp's rows out of the buffer that they came through.
  __device__ __forceinline__ void Take(const Rows<S>& own, const char* buffer) {
    const auto read = [&](uint32_t(&four)[4], int step) {
      cuda::LoadMatrices<false>(four, buffer + OffsetOf(step, kKeys, own.warp));
    };
    const bool to_f16 = S::kTakesBothTypes && own.arguments.dtype == DType::kBF16;
    cuda::RowsToF16 converter;
    if (to_f16) {
#pragma unroll 4
      for (int step = 0; step < kSteps; ++step) {
        uint32_t four[4];
        read(four, step);
        converter.Measure(four);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) scales_[row] *= converter.Settle(row);
    }
#pragma unroll
    for (int step = kRegisterSteps; step < kSteps; ++step) {
      uint32_t four[4];
      read(four, step);
      if (to_f16) converter.Convert(four);
      StoreMatrices(
          SharedAddress(own.block.queries) + OffsetOf(step - kRegisterSteps, kRows, own.warp),
          four[0], four[1], four[2], four[3]);
    }
#pragma unroll
    for (int step = 0; step < kRegisterSteps; ++step) read(steps_[step], step);
    if (to_f16) {
#pragma unroll
      for (auto& step : steps_) converter.Convert(step);
    }
  }

  const Descriptor stored_;
  const Descriptor buffers_;
  const bool has_tail_;
  float scales_[2];
  uint32_t steps_[kRegisterSteps][4];
};

}  // namespace attnd::hopper::wide
