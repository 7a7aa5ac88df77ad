// A warpgroup of the prefill kernel: 64 rows of every job that its block takes.
#pragma once

#include "kernels/nvidia/hopper/prefill/modifiers.cuh"
#include "kernels/nvidia/hopper/prefill/warp_rows.cuh"
#include "kernels/nvidia/hopper/softmax/online_softmax.cuh"
#include "kernels/nvidia/hopper/wgmma.cuh"

namespace attnd::hopper {

template <typename S>
class Consumer {
 public:
  // `warp` counts the consumers' warps from 0.
  __device__ __forceinline__ Consumer(Pipeline<S>& pipeline, const cuda::Arguments& arguments,
                                      const Folding& folding, int warp)
      : pipeline_(pipeline),
        arguments_(arguments),
        folding_(folding),
        warp_(warp),
        turns_(warp / 4),
        queries_(pipeline.QueryChunk(0, warp / 4 * kGroupRows, 0), 0),
        keys_(pipeline.keys, 0),
        values_(pipeline.values, S::kKeys * kPieceRowBytes),
        softmax_(S::kModified ? 1 : arguments.scale) {
    ClearOutput();
  }

  // A warp runs a step's instructions one after another, and the tensor cores idle if that takes
  // longer than both warpgroups' products. So whatever can wait is done while its scores are being
  // multiplied.
  //
  // Each step issues one tile's scores together with the previous tile's values, and computes the
  // softmax while the second product runs. Where there is room for two jobs' Q, the steps run on
  // from one job into the next.
  __device__ __forceinline__ void Run() {
    volatile Carried carried;
    int32_t tiles = AwaitJob(0);
    if (S::kDoubleBufferedQ) Start(0, tiles);
    for (uint32_t job = 0;; ++job) {
      if (!S::kDoubleBufferedQ) Start(job, tiles);
      for (int32_t first = 1; first < tiles; first += kTilesPerSum) {
        const int32_t end = min(first + kTilesPerSum, tiles);
#pragma unroll 1
        for (int32_t tile = first; tile < end; ++tile) {
          IssueScores(job);
          IssueValues(tile > 1);
          turns_.Pass();
          const bool general = AbsorbScores<1, true>(job, tile == tiles - 1);
          AwaitValues<!kPacksAhead>();
          if (general) softmax_.Rescale(output_);
          EndStep();
        }
        if (tiles > kTilesPerSum + 1) Carry(carried, first == 1, end == tiles);
      }
      if (kReleasesEarly && tiles > 1) pipeline_.query_ring.Release(job);
      const bool add = tiles > 1;
      if (!S::kDoubleBufferedQ) Drain(job, add);
      tiles = AwaitJob(job + 1);
      if (tiles == 0) {
        if (S::kDoubleBufferedQ) Drain(job, add);
        break;
      }
      if (S::kDoubleBufferedQ) RunOn(job, add, tiles);
    }
    turns_.End();
  }

 private:
  using T = typename S::T;
  using Probabilities = uint32_t[S::kKeys / 4];

  // Whether there are registers for the next probabilities, beside the scores and the present ones.
  static constexpr bool kPacksAhead = S::kConsumers == 2 || S::kKeys <= 96;

  // Whether Q and the rows' keys are released after the last scores. ALiBi needs the keys longer.
  static constexpr bool kReleasesEarly = S::kDoubleBufferedQ && !S::kModified;

  // Tensor cores truncate as they add, which shrinks a sum by about 1e-9 of itself for each key. So
  // every 64K keys the output moves to a total in local memory, and starts again from zero.
  static constexpr int32_t kTilesPerSum = 512;
  struct Carried {
    float total[2][Fragment<S::kValueDim>::kSlots];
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
        const float earlier = carried.total[row][slot];
        if (!first) total = fmaf(earlier, decay, total);
        carried.total[row][slot] = total;
        output_.at(row, slot) = last ? total : 0;
      }
    }
  }

  // A plain assignment becomes a select for each register, which every job would pay for.
  __device__ __forceinline__ void ClearOutput() {
#pragma unroll
    for (int i = 0; i < 2 * output_.kSlots; ++i)
      asm volatile("mov.b32 %0, 0;" : "=f"(output_.values[i]));
  }

  // Returns the job's number of tiles.
  __device__ __forceinline__ int32_t AwaitJob(uint32_t job) {
    return cuda::Uniform(pipeline_.AwaitJob(job).tiles);
  }

  // A job's first step, by itself.
  __device__ __forceinline__ void Start(uint32_t job, int32_t tiles) {
    AwaitQueries(job);
    IssueScores(job);
    turns_.Pass();
    Begin(job);
    AbsorbScores<0>(job, tiles == 1);
    EndStep();
  }

  // A job's last step, by itself.
  __device__ __forceinline__ void Drain(uint32_t job, bool add) {
    IssueValues(add, LastKeys(job));
    const float2 factors = Finish(job);
    AwaitValues<true>();
    Store(job, factors);
  }

  // A job's last step, and the first of the next, which has `tiles`.
  __device__ __forceinline__ void RunOn(uint32_t job, bool add, int32_t tiles) {
    const int32_t last_keys = LastKeys(job);
    AwaitQueries(job + 1);
    IssueScores(job + 1);
    IssueValues(add, last_keys);
    turns_.Pass();
    const float2 factors = Finish(job);
    Begin(job + 1);
    AbsorbScores<1>(job + 1, tiles == 1);
    AwaitValues<true>();
    EndStep();
    Store(job, factors);
  }

  __device__ __forceinline__ void AwaitQueries(uint32_t job) {
    pipeline_.query_ring.AwaitFull(job);
  }

  __device__ __forceinline__ int32_t LastKeys(uint32_t job) const {
    return cuda::Uniform(pipeline_.JobAt(job).last_keys[warp_ / 4]);
  }

  __device__ __forceinline__ void Begin(uint32_t job) {
    key_ = pipeline_.JobAt(job).first_key;
    interior_ = rows(job).Interior();
    softmax_.Reset();
  }

  __device__ __forceinline__ void IssueScores(uint32_t job) {
    const Descriptor queries =
        queries_.After(job % pipeline_.kQueryStages * sizeof(pipeline_.queries[0]));
    const Descriptor keys =
        keys_.After(pipeline_.key_ring.StageOf(step_) * sizeof(pipeline_.keys[0]));
    pipeline_.key_ring.AwaitFull(step_);
    turns_.Take();
    BeginProducts();
    MultiplyScores<T, S::kKeyDim, S::kRows>(scores_, queries, keys);
    CommitProducts();
  }

  // A job's first tile overwrites the output; the others add to it. Only the first `keys` count.
  __device__ __forceinline__ void IssueValues(bool add, int32_t keys = S::kKeys) {
    const Descriptor values =
        values_.After(pipeline_.value_ring.StageOf(step_ - 1) * sizeof(pipeline_.values[0]));
    if constexpr (kPacksAhead) TakeProbabilities();
    pipeline_.value_ring.AwaitFull(step_ - 1);
    Pin(output_);
    MultiplyValues<S::kKeys>(values, add, keys);
  }

  // Each count of keys has its own run of products. ptxas serializes a run that a branch can leave.
  template <int Most>
  __device__ __forceinline__ void MultiplyValues(Descriptor values, bool add, int32_t keys) {
    if constexpr (Most > 16) {
      if (keys <= Most - 16) return MultiplyValues<Most - 16>(values, add, keys);
    }
    BeginProducts();
#pragma unroll
    for (int key = 0; key < Most; key += 16) {
      Multiply<T, kByRow>(output_, &probabilities_[key / 4], values.At(key * kPieceRowBytes),
                          add || key > 0);
    }
    CommitProducts();
  }

  // `Later` means that the tile is not the job's first. Returns whether it took the general path.
  template <int Pending, bool Later = false>
  __device__ __forceinline__ bool AbsorbScores(uint32_t job, bool last) {
    constexpr bool kTries = Later && !S::kBiased && (S::kModified || kPacksAhead);
    const PolynomialSoftcap cap =
        kTries && S::kModified ? pipeline_.JobAt(job).cap : PolynomialSoftcap();
    const bool usual = kTries && __all_sync(cuda::kWholeWarp, LooksUsual(cap));
    const bool edge = WarpRows<S>::IsEdge(key_, interior_);
    AwaitProducts<Pending>(scores_);
    if (ElectOne()) pipeline_.key_ring.Release(step_);
    if (!S::kDoubleBufferedQ && last) pipeline_.query_ring.Release(job);
    if (__builtin_expect(edge, 0)) rows(job).Hide(key_, scores_);
    if (kReleasesEarly && !Later && last) pipeline_.query_ring.Release(job);
    const bool general = !usual || !TryUsual(cap);
    if (__builtin_expect(general, !kTries)) {
      if (kTries) CopyScores();
      if constexpr (S::kModified) {
        AbsorbModified(rows(job), key_, scores_, softmax_);
      } else {
        softmax_.template Absorb<!Later>(scores_);
      }
      if (kPacksAhead) Pack(next_probabilities_);
    }
    if (!kPacksAhead) Pin(scores_);
    key_ += S::kKeys;
    return general;
  }

  // The usual tile moves no reference, and takes a fast path through the softmax.
  __device__ __forceinline__ bool LooksUsual(const PolynomialSoftcap& cap) const {
    if (!S::kModified || cap.absent()) return softmax_.HasSmallReferences();
    return cap.usable() && cap.Suits(fminf(softmax_.reference(0), softmax_.reference(1)));
  }

  __device__ __forceinline__ bool TryUsual(const PolynomialSoftcap& cap) {
    const auto with = [&](auto exponent, float ceiling) {
      return kPacksAhead ? softmax_.Try(scores_, exponent, ceiling, next_probabilities_)
                         : softmax_.Try(scores_, exponent, ceiling);
    };
    if (!S::kModified) return with(softmax_.plain(), INFINITY);
    return cap.usable() ? with(cap, cap.reach()) : with(Linear{cap.scale_log2()}, INFINITY);
  }

  // ptxas wants the scores in other registers for the general path. Left to itself, it copies them
  // before the two paths diverge.
  __device__ __forceinline__ void CopyScores() {
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      asm volatile("add.ftz.f32 %0, %0, 0f00000000;" : "+f"(scores_.values[i]));
    }
  }

  template <bool AfterBranch>
  __device__ __forceinline__ void AwaitValues() {
    // This wait has ended already. It is here as a branch: without one, ptxas lifts the wait below
    // above the exponentials, and they no longer overlap the product.
    if (AfterBranch) pipeline_.value_ring.AwaitFull(step_ - 1);
    AwaitProducts<0>(output_);
    if (ElectOne()) pipeline_.value_ring.Release(step_ - 1);
  }

  __device__ __forceinline__ void Pack(Probabilities& probabilities) {
#pragma unroll
    for (int i = 0; i < S::kKeys / 4; ++i) {
      probabilities[i] = cuda::Pack<T>(scores_.values[2 * i], scores_.values[2 * i + 1]);
      asm volatile("" : "+r"(probabilities[i])::"memory");
    }
  }

  // ptxas would drop a plain copy, and pack into the registers that a product is reading.
  __device__ __forceinline__ void TakeProbabilities() {
    const uint32_t zero = arguments_.item_count >> 31;
#pragma unroll
    for (int i = 0; i < S::kKeys / 4; ++i) {
      asm volatile("or.b32 %0, %1, %2;"
                   : "=r"(probabilities_[i])
                   : "r"(next_probabilities_[i]), "r"(zero)
                   : "memory");
    }
  }

  __device__ __forceinline__ void EndStep() {
    if (!kPacksAhead) Pack(probabilities_);
    ++step_;
  }

  __device__ __forceinline__ float2 Finish(uint32_t job) {
    const float2 factors = rows(job).Finish({softmax_.State(0), softmax_.State(1)});
    if (S::kDoubleBufferedQ && !kReleasesEarly) pipeline_.query_ring.Release(job);
    return factors;
  }

  __device__ __forceinline__ void Store(uint32_t job, float2 factors) {
    if (__any_sync(cuda::kWholeWarp, pipeline_.JobAt(job).item.keys.size() == 0)) ClearOutput();
    rows(job).Store(output_, factors);
  }

  __device__ __forceinline__ WarpRows<S> rows(uint32_t job) const {
    return {pipeline_, arguments_, folding_, warp_, job};
  }

  Pipeline<S>& pipeline_;
  const cuda::Arguments& arguments_;
  const Folding& folding_;
  const int warp_;
  const Turns<S::kConsumers> turns_;
  const Descriptor queries_;  // These are of the first stages.
  const Descriptor keys_;
  const Descriptor values_;

  uint32_t step_ = 0;  // Counts tiles over all jobs.
  int32_t key_;        // The first key of the next tile of scores.
  KeyRange interior_;  // The keys that all of this warp's rows see.
  OnlineSoftmax<T> softmax_;
  Fragment<S::kKeys> scores_;
  Probabilities next_probabilities_;
  Probabilities probabilities_;
  Fragment<S::kValueDim> output_;
};

}  // namespace attnd::hopper
