// The warpgroup that computes the scores and the softmax.
#pragma once

#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/hopper/softmax/lazy_reference.cuh"
#include "kernels/nvidia/hopper/wide/quantized.cuh"
#include "kernels/nvidia/hopper/wide/queries.cuh"

namespace attnd::hopper::wide {

template <typename S>
class Scores {
 public:
  __device__ __forceinline__ explicit Scores(const Rows<S>& own) : own_(own) {
#pragma unroll
    for (float& exponent : exponents_) exponent = kNoScore;
  }

  // A tile's exponentials are computed under the next tile's product.
  __device__ __forceinline__ void Run() {
    const auto& [block, arguments, job, job_index, warp] = own_;
    if (job_index == 0) LoadQueries(own_);
    DescribeRows();
    Queries<S> queries(own_);
    const Schedule schedule(arguments, job.item);
    const int32_t first_key = cuda::Uniform(job.item.keys.begin);
    const uint32_t first_use = own_.first_use();
    const uint32_t first_tile = own_.first_tile();
    // Tile -1 writes over the last job's last probabilities. Waiting for those also keeps the
    // releases in order, without which a load warp could mistake the ring's phase.
    if (S::kPersistent) block.probability_ring.AwaitEmpty(first_tile + 1);
#pragma unroll
    for (int part = 1; part <= kQueryUses; ++part)
      block.template Release<kScoreWarps>(first_use - part);
    if (schedule.tiles > 0) AwaitKeys(first_use);
    if (kHasUnits<S> && schedule.tiles > 0) queries.CountKeysIn(UnitOf(block, false).value());
#pragma unroll 1
    for (int32_t tile = 0; tile < schedule.tiles; ++tile) {
      const uint32_t use = first_use + schedule.KeyUse(tile);
      const uint32_t number = first_tile + tile;
      Fragment<kKeys> scores;
      queries.Multiply(scores, block.tile_ring.StageOf(use), [&](int step) {
        if (step % 2 == 0 && step < kKeys / 2) Weigh(step / 2, number - 1);
        if (step == kPublishStep) Publish(number - 1, tile > 0);
      });
      block.probability_ring.AwaitEmpty(number);
      if (tile + 1 < schedule.tiles) AwaitKeys(first_use + schedule.KeyUse(tile + 1));
      AwaitProducts<0>(scores);
      if (!schedule.v_in_k) block.template Release<kScoreWarps>(use);

#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        scores.values[i] = __fmul_rn(scores.values[i], queries.scale(i / 2 % 2));
      }
      const int32_t key = first_key + tile * kKeys;
      float2 decays = {1, 1};
      if (__builtin_expect(!IsPlain(scores, key), 0)) {
        decays = {Modify(scores, 0, key), Modify(scores, 1, key)};
      }
      if (cuda::LaneIndex() % 4 == 0) block.decays[Ring<2>::StageOf(number)][own_.Quad()] = decays;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        exponents_[i] = scores.values[i] - Finite(references_[i / 2 % 2]);
      }
    }
    const uint32_t last = first_tile + schedule.tiles - 1;
#pragma unroll
    for (int pair = 0; pair < kKeys / 4; ++pair) Weigh(pair, last);
    Publish(last, schedule.tiles > 0);
#pragma unroll
    for (int row = 0; row < 2; ++row) Finish(row);
    job.factors_ready.Arrive();
  }

 private:
  // The step of a tile's product after which the last tile's values may be multiplied. Measured,
  // value warps that only widen do better later, and those that also scale sooner.
  static constexpr int kPublishStep = S::kTakesBothTypes ? 30 : kKeys / 2;
  // A reference lies this far above the score that last moved it, and stays until one passes that
  // score by the slack.
  static constexpr float kHeadroom = HeadroomOf<typename S::T>(kReferenceSlack) * cuda::kLn2;
  static constexpr float kMostExponent = kReferenceSlack * cuda::kLn2 - kHeadroom;

  static __device__ __forceinline__ float Finite(float reference) {
    return reference == kNoScore ? 0 : reference;
  }

  // The rows stay in shared memory, as few tiles need them.
  __device__ __forceinline__ void DescribeRows() {
    const auto& [block, arguments, job, job_index, warp] = own_;
    const Sequence& sequence = job.sequence;
    const WorkItem& item = job.item;
    const cuda::Row row(arguments, sequence, item, own_.First() + cuda::LaneIndex() % 16);
    if (cuda::LaneIndex() < 16) block.rows[warp * kWarpRows + cuda::LaneIndex()] = row;
    const bool modified = arguments.softcap != 0 || arguments.alibi_slopes != nullptr;
    const int32_t end = modified ? 0 : min(row.keys.end, FirstMaskedKey(sequence));
    plain_ = {__reduce_max_sync(cuda::kWholeWarp, row.keys.begin),
              __reduce_min_sync(cuda::kWholeWarp, end)};
  }

  // Whether the warp's scores need no modifier, and its references can stay.
  __device__ __forceinline__ bool IsPlain(Fragment<kKeys>& scores, int32_t key) const {
    bool plain = key >= plain_.begin && key + kKeys <= plain_.end;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float tops[2] = {scores.at(row, 0), scores.at(row, 1)};
#pragma unroll
      for (int slot = 2; slot < scores.kSlots; ++slot) {
        tops[slot % 2] = fmaxf(tops[slot % 2], scores.at(row, slot));
      }
      plain &= fmaxf(tops[0], tops[1]) - references_[row] <= kMostExponent;
    }
    return __all_sync(cuda::kWholeWarp, plain);
  }

  // Modifies a row's scores and raises its reference. Returns the decay of earlier probabilities.
  __device__ __forceinline__ float Modify(Fragment<kKeys>& scores, int row, int32_t key) {
    own_.block.rows[own_.InBlock(row)].Modify(own_.arguments, own_.job.sequence, scores, row, key);
    const float top = fmaxf(references_[row], scores.RowMax(row) + kHeadroom);
    const float decay = cuda::Exp2((references_[row] - Finite(top)) * cuda::kLog2E);
    references_[row] = top;
    sums_[row] *= decay;
    return decay;
  }

  __device__ __forceinline__ void AwaitKeys(uint32_t use) const {
    own_.block.tile_ring.AwaitFull(use);
    // Widened tiles come by plain stores. Measured, the fence costs less here than after those.
    if (S::kQuantized) FenceForCopies();
  }

  // Computes a pair of a tile's probabilities, and stores them once it has four.
  __device__ __forceinline__ void Weigh(int pair, uint32_t tile) {
    const float low = cuda::Exp2(exponents_[2 * pair] * cuda::kLog2E);
    const float high = cuda::Exp2(exponents_[2 * pair + 1] * cuda::kLog2E);
    sums_[pair % 2] += low + high;
    pairs_[pair % 4] = cuda::Pack<typename S::T>(low, high);
    if (pair % 4 < 3) return;
    StoreMatrices(SharedAddress(own_.block.probabilities) +
                      (OffsetOf(pair / 4, kRows, own_.warp) ^ Ring<2>::StageOf(tile) * kKeys * 2),
                  pairs_[0], pairs_[1], pairs_[2], pairs_[3]);
  }

  // Lets the value warps have a tile's probabilities.
  __device__ __forceinline__ void Publish(uint32_t tile, bool exists) const {
    own_.block.probability_ring.filled[Ring<2>::StageOf(tile)].ArriveIf(exists);
  }

  __device__ __forceinline__ void Finish(int row) const {
    const auto& [block, arguments, job, job_index, warp] = own_;
    const Sequence& sequence = job.sequence;
    const WorkItem& item = job.item;
    const float2 state = {references_[row], cuda::QuadSum(sums_[row])};
    const int index = own_.InItem(row);
    if (cuda::LaneIndex() % 4 != 0 || index >= item.rows()) return;
    if (item.splits > 1) {
      arguments.partials.states[cuda::PartialRowOf(arguments, item, item.split, index)] = state;
    } else {
      const cuda::Row& described = block.rows[own_.InBlock(row)];
      const RowResult result = described.Finish(arguments, item, state);
      arguments.lse[described.Vector(arguments, sequence)] = result.lse;
      job.factors[own_.InBlock(row)] = result.factor;
    }
  }

  const Rows<S>& own_;
  KeyRange plain_;  // The keys that all of the warp's rows see, with no modifier.
  float references_[2] = {kNoScore, kNoScore};
  float sums_[2] = {};
  float exponents_[kKeys / 2];  // Of the last tile's probabilities.
  uint32_t pairs_[4];
};

}  // namespace attnd::hopper::wide
