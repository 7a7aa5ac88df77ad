// A warpgroup of the prefill kernel: 64 rows of every job that its block takes.
#pragma once

#include "kernels/hopper/online_softmax.cuh"
#include "kernels/hopper/pipeline.cuh"
#include "kernels/hopper/wgmma.cuh"

namespace attnd::hopper {

template <typename S>
class Consumer {
 public:
  // `warp` counts the consumers' warps from 0.
  __device__ __forceinline__ Consumer(Pipeline<S>& pipeline, const cuda::Arguments& arguments,
                                      const CUtensorMap& out, int warp)
      : pipeline_(pipeline),
        arguments_(arguments),
        out_(out),
        warp_(warp),
        turns_(warp / 4),
        softmax_(arguments.scale) {
    ClearOutput();
  }

  // Each step issues one tile's scores together with the previous tile's values, and computes the
  // softmax while the second product runs. The steps run on from one job into the next.
  __device__ __forceinline__ void Run() {
    volatile Carried carried;
    int32_t tiles = AwaitJob(0);
    AwaitQueries(0);
    IssueScores(0);
    turns_.Pass();
    Begin(0);
    AbsorbScores<0>(0);
    PackWeights();
    for (uint32_t job = 0;; ++job) {
#pragma unroll 1
      for (int32_t tile = 1; tile < tiles; ++tile) {
        IssueScores(job);
        IssueValues(tile > 1);
        turns_.Pass();
        AbsorbScores<1>(job);
        AwaitValues();
        softmax_.Rescale(output_);
        PackWeights();
        if (tiles > kTilesPerSum && (tile % kTilesPerSum == 0 || tile == tiles - 1)) {
          Carry(carried, tile == kTilesPerSum, tile == tiles - 1);
        }
      }
      const bool add = tiles > 1;
      tiles = AwaitJob(job + 1);
      if (tiles == 0) return Drain(job, add);
      AwaitQueries(job + 1);
      IssueScores(job + 1);
      IssueValues(add);
      turns_.Pass();
      const float2 factors = Finish(job);
      Begin(job + 1);
      AbsorbScores<1>(job + 1);
      AwaitValues();
      PackWeights();
      Store(job, factors);
    }
  }

 private:
  using T = typename S::T;
  static constexpr int kRowBytes = kSwizzleElements * sizeof(T);

  // Tensor cores truncate as they add, which shrinks a sum by about 1e-9 of itself for each key. So
  // every 64K keys the output moves to a total in local memory, and starts again from zero.
  static constexpr int32_t kTilesPerSum = 512;
  struct Carried {
    float total[2][Fragment<S::kDim>::kSlots];
    float reference[2];
  };

  // The job's last Carry leaves the whole total in the output.
  __device__ __forceinline__ void Carry(volatile Carried& carried, bool first, bool last) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float decay = first ? 0 : softmax_.DecaySince(row, carried.reference[row]);
      carried.reference[row] = softmax_.reference(row);
#pragma unroll
      for (int slot = 0; slot < output_.kSlots; ++slot) {
        float total = output_.at(row, slot);
        if (!first) total = fmaf(carried.total[row][slot], decay, total);
        carried.total[row][slot] = total;
        output_.at(row, slot) = last ? total : 0;
      }
    }
  }

  __device__ __forceinline__ int RowInJob(int row) const {
    return warp_ * kWarpRows + cuda::RowOf(row);
  }

  // With `= {}` or a range-based loop, nvcc 13.0 moves the whole object to local memory.
  __device__ __forceinline__ void ClearOutput() {
#pragma unroll
    for (int i = 0; i < 2 * output_.kSlots; ++i) output_.values[i] = 0;
  }

  // Returns the job's number of tiles.
  __device__ __forceinline__ int32_t AwaitJob(uint32_t job) {
    return cuda::Uniform(pipeline_.AwaitJob(job).tiles);
  }

  __device__ __forceinline__ void AwaitQueries(uint32_t job) {
    pipeline_.queries_loaded[job % 2].Wait(Ring<2>::ParityOf(job));
  }

  __device__ __forceinline__ void Begin(uint32_t index) {
    const auto& job = pipeline_.jobs[index % 2];
    key_ = job.item.keys.begin;
    interior_ = {job.row_keys[warp_ * kWarpRows + kWarpRows - 1].begin,
                 min(job.row_keys[warp_ * kWarpRows].end, FirstMaskedKey(job.sequence))};
    softmax_.Reset();
  }

  __device__ __forceinline__ void IssueScores(uint32_t job) {
    const Descriptor queries(&pipeline_.queries[job % 2][warp_ / 4 * kGroupRows * kSwizzleElements],
                             0);
    const Descriptor keys(pipeline_.keys[pipeline_.key_ring.StageOf(step_)], 0);
    pipeline_.key_ring.AwaitFull(step_);
    turns_.Take();
    BeginProducts();
    MultiplyTransposed<T, false>(scores_, queries.At(0), keys.At(0));
#pragma unroll
    for (int d = 16; d < S::kDim; d += 16) {
      const int piece = d / kSwizzleElements * kRowBytes;
      const int within = d % kSwizzleElements * sizeof(T);
      MultiplyTransposed<T, true>(scores_, queries.At(piece * S::kRows + within),
                                  keys.At(piece * kTileKeys + within));
    }
    CommitProducts();
  }

  // A job's first tile overwrites the output; the others add to it.
  __device__ __forceinline__ void IssueValues(bool add) {
    const Descriptor values(pipeline_.values[pipeline_.value_ring.StageOf(step_ - 1)],
                            kTileKeys * kRowBytes);
    pipeline_.value_ring.AwaitFull(step_ - 1);
    Pin(output_);
    BeginProducts();
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
      Multiply<T>(output_, &weights_[key / 4], values.At(key * kRowBytes), add || key > 0);
    }
    CommitProducts();
  }

  template <int Pending>
  __device__ __forceinline__ void AbsorbScores(uint32_t index) {
    AwaitProducts<Pending>(scores_);
    if (cuda::LaneIndex() == 0) pipeline_.key_ring.Release(step_);
    if (__any_sync(cuda::kWholeWarp, key_ < interior_.begin || key_ + kTileKeys > interior_.end)) {
      const auto& job = pipeline_.jobs[index % 2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scores_.Hide(row, key_, job.row_keys[RowInJob(row)], job.sequence, arguments_.masks,
                     job.item.first_query + min(RowInJob(row), job.item.queries - 1));
      }
    }
    softmax_.Absorb(scores_);
    Pin(scores_);
    key_ += kTileKeys;
  }

  __device__ __forceinline__ void AwaitValues() {
    // This wait has ended already. It is here as a branch: without one, ptxas lifts the wait below
    // above the exponentials, and they no longer overlap the product.
    pipeline_.value_ring.AwaitFull(step_ - 1);
    AwaitProducts<0>(output_);
    if (cuda::LaneIndex() == 0) pipeline_.value_ring.Release(step_ - 1);
  }

  // Ends a step.
  __device__ __forceinline__ void PackWeights() {
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) {
      weights_[i] = cuda::Pack<T>(scores_.values[2 * i], scores_.values[2 * i + 1]);
      asm volatile("" : "+r"(weights_[i])::"memory");
    }
    ++step_;
  }

  // Writes lse, and returns the factors that normalise the thread's two rows.
  __device__ __forceinline__ float2 Finish(uint32_t index) {
    const auto& job = pipeline_.jobs[index % 2];
    const RowResult rows[2] = {softmax_.Finish(0, job.sink), softmax_.Finish(1, job.sink)};
    const int row = cuda::LaneIndex() % 4;  // Two threads of a quad write one row each.
    if (row < 2 && RowInJob(row) < job.item.queries) {
      const int64_t token = job.sequence.query_row + job.item.first_query + RowInJob(row);
      arguments_.lse[token * arguments_.q_heads + job.item.first_head] =
          row == 0 ? rows[0].lse : rows[1].lse;
    }
    return {rows[0].factor, rows[1].factor};
  }

  // Each warp sends its 16 rows through a box of its own, so no warp waits for another.
  __device__ __forceinline__ void Store(uint32_t index, float2 factors) {
    const auto& job = pipeline_.jobs[index % 2];
    if (cuda::Uniform(job.item.keys.size()) == 0) ClearOutput();
    const int lane = cuda::LaneIndex();
    if (lane == 0) AwaitStores();
    __syncwarp();
    const uint32_t row = SharedAddress(pipeline_.output[warp_]) + lane % 16 * kRowBytes;
#pragma unroll
    for (int d = 0; d < S::kDim; d += 16) {
      const float* o = &output_.values[d / 2];
      const int chunk = (d % kSwizzleElements / 8 + lane / 16) ^ lane % 8;
      StoreMatrices(row + d / kSwizzleElements * kWarpRows * kRowBytes + chunk * 16,
                    cuda::Pack<T>(o[0] * factors.x, o[1] * factors.x),
                    cuda::Pack<T>(o[2] * factors.y, o[3] * factors.y),
                    cuda::Pack<T>(o[4] * factors.x, o[5] * factors.x),
                    cuda::Pack<T>(o[6] * factors.y, o[7] * factors.y));
    }
    FenceForCopies();
    __syncwarp();
    const int32_t count = min(kWarpRows, job.item.queries - warp_ * kWarpRows);
    if (lane == 0 && count > 0) {
      StoreRows<kWarpRows, S::kDim>(
          pipeline_.output[warp_], out_,
          job.sequence.query_row + job.item.first_query + warp_ * kWarpRows, count,
          job.item.first_head);
    }
    pipeline_.job_ring.Release(index);
  }

  // The last step of the block's last job.
  __device__ __forceinline__ void Drain(uint32_t job, bool add) {
    IssueValues(add);
    const float2 factors = Finish(job);
    AwaitValues();
    Store(job, factors);
    turns_.End();
    if (cuda::LaneIndex() == 0) AwaitStores();
  }

  Pipeline<S>& pipeline_;
  const cuda::Arguments& arguments_;
  const CUtensorMap& out_;
  const int warp_;
  const Turns<S::kConsumers> turns_;

  uint32_t step_ = 0;  // Counts tiles over all jobs.
  int32_t key_;        // The first key of the next tile of scores.
  KeyRange interior_;  // The keys that all of this warp's rows see.
  OnlineSoftmax<T> softmax_;
  Fragment<kTileKeys> scores_;
  uint32_t weights_[kTileKeys / 4];
  Fragment<S::kDim> output_;
};

}  // namespace attnd::hopper
