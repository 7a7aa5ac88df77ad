// The running softmax of a thread's two rows, over unscaled scores.
#pragma once

#include <type_traits>

#include "kernels/nvidia/hopper/softmax/lazy_reference.cuh"
#include "kernels/nvidia/hopper/softmax/row_max.cuh"

namespace attnd::hopper {

// A score in base 2, plus `shift`, where it is only scaled.
struct Linear {
  float factor;

  __device__ __forceinline__ float operator()(float dot, float shift) const {
    return fmaf(dot, factor, shift);
  }
};

template <typename T>
class OnlineSoftmax {
 public:
  // `scale` must be positive, so that the largest q.k is the largest score.
  __device__ __forceinline__ explicit OnlineSoftmax(float scale)
      : scale_(scale), scale_log2_(scale * cuda::kLog2E) {}

  __device__ __forceinline__ void Reset() {
    reference_[0] = reference_[1] = kNoScore;
    sum_[0] = sum_[1] = 0;
  }

  // Turns scores into probabilities, against references that move only if they must.
  template <bool First = false, int Columns>
  __device__ __forceinline__ void Absorb(cuda::Fragment<Columns>& scores) {
    const RowMaxima maxima(scores);
    float offset[2] = {reference_[0] * scale_log2_, reference_[1] * scale_log2_};
    const auto stays = [&](int row) {
      return (maxima.Bound(row) - reference_[row]) * scale_log2_ <= kReferenceSlack;
    };
    if (First || !AllStay(stays(0) & stays(1) & (fmaxf(offset[0], offset[1]) <= kLargeOffset))) {
      float top[2];
      maxima.Find(top);
      if constexpr (First) {
        reference_[0] = top[0], reference_[1] = top[1];
        decay_[0] = decay_[1] = 0;
      } else {
        MoveReferences(top);
      }
      // One fused multiply-add scales a score and takes off the reference, but the offset in it has
      // been rounded. Where it is so large that this shows, the reference is taken off first.
      offset[0] = OffsetOf(0), offset[1] = OffsetOf(1);
      if (__any_sync(cuda::kWholeWarp, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargeOffset)) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const float first = fabsf(offset[row]) > kLargeOffset ? reference_[row] : 0;
          if (first != 0) offset[row] = 0;
#pragma unroll
          for (int slot = 0; slot < scores.kSlots; ++slot) scores.at(row, slot) -= first;
        }
      }
    }
    ToProbabilities(scores, offset, Linear{scale_log2_});
  }

  // The same where exponent(x, shift) is x's score in base 2, plus `shift`. `top` are the rows'
  // largest scores, and no reference may be large.
  template <int Columns, typename Exponent>
  __device__ __forceinline__ void Absorb(cuda::Fragment<Columns>& scores, const float (&top)[2],
                                         Exponent exponent) {
    MoveReferences(top);
    ToProbabilities(scores, {OffsetOf(0), OffsetOf(1)}, exponent);
  }

  __device__ __forceinline__ bool HasSmallReferences() const {
    return fmaxf(fabsf(reference_[0]), fabsf(reference_[1])) * scale_log2_ <= kLargeOffset;
  }

  // Absorbs a tile that moves no reference and has no score above `ceiling`. For any other it
  // returns false, and leaves the scores as they are. The references must be small, and `exponent`
  // must rise.
  template <int Columns, typename Exponent>
  __device__ __forceinline__ bool Try(cuda::Fragment<Columns>& scores, Exponent exponent,
                                      float ceiling) {
    const RowMaxima maxima(scores);
    const auto stays = [&](int row) {
      return exponent(maxima.Bound(row), ShiftOf(row)) <= LimitOf(row, kReferenceSlack, ceiling);
    };
    if (!AllStay(stays(0) & stays(1))) return false;
    ToProbabilities(scores, {reference_[0] * scale_log2_, reference_[1] * scale_log2_}, exponent);
    return true;
  }

  // The same, when there are registers to pack the probabilities apart from the scores. This needs
  // no maximum, as no probability is above their sum.
  template <int Columns, typename Exponent>
  __device__ __forceinline__ bool Try(cuda::Fragment<Columns>& scores, Exponent exponent,
                                      float ceiling, uint32_t (&probabilities)[Columns / 4]) {
    float sums[2];
    bool stay = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int slot = 0; slot < scores.kSlots; slot += 2) {
        const float low = cuda::Exp2(exponent(scores.at(row, slot), ShiftOf(row)));
        const float high = cuda::Exp2(exponent(scores.at(row, slot + 1), ShiftOf(row)));
        sums[row] = (slot == 0 ? low : sums[row] + low) + high;
        probabilities[slot + row] = cuda::Pack<T>(low, high);
      }
      stay &= sums[row] <= (ceiling == INFINITY ? exp2f(kSumSlack - kHeadroom)
                                                : cuda::Exp2(LimitOf(row, kSumSlack, ceiling)));
    }
    if (!__all_sync(cuda::kWholeWarp, stay)) return false;
    sum_[0] += sums[0], sum_[1] += sums[1];
    return true;
  }

  __device__ __forceinline__ Linear plain() const { return {scale_log2_}; }

  // Rescales the output of the earlier tiles to the references of the last Absorb.
  template <int Columns>
  __device__ __forceinline__ void Rescale(cuda::Fragment<Columns>& output) const {
    if (!moved_) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int slot = 0; slot < output.kSlots; ++slot) output.at(row, slot) *= decay_[row];
    }
  }

  __device__ __forceinline__ float reference(int row) const { return reference_[row]; }

  // The factor that rescales a probability from an earlier reference to the current one.
  __device__ __forceinline__ float DecaySince(int row, float earlier) const {
    return earlier == kNoScore ? 0 : cuda::Exp2((earlier - reference_[row]) * scale_log2_);
  }

  // The row's reference, and the sum of its probabilities.
  __device__ __forceinline__ float2 State(int row) const {
    return {fmaf(reference_[row], scale_, kHeadroom * cuda::kLn2), cuda::QuadSum(sum_[row])};
  }

 private:
  // The slack for the sum of a thread's 32 probabilities in a row. A larger sum moves the
  // reference.
  static constexpr float kSumSlack = kReferenceSlack + 5;
  static constexpr float kHeadroom = HeadroomOf<T>(kSumSlack);
  // Below this, an offset's rounding changes a probability by at most 2^-15.
  static constexpr float kLargeOffset = 1024;

  __device__ __forceinline__ bool AllStay(bool own) {
    decay_[0] = decay_[1] = 1;
    moved_ = false;
    return __all_sync(cuda::kWholeWarp, own);
  }

  __device__ __forceinline__ void MoveReferences(const float (&top)[2]) {
    const bool moves[2] = {(top[0] - reference_[0]) * scale_log2_ > kReferenceSlack,
                           (top[1] - reference_[1]) * scale_log2_ > kReferenceSlack};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      decay_[row] = moves[row] ? cuda::Exp2((reference_[row] - top[row]) * scale_log2_) : 1;
      if (moves[row]) reference_[row] = top[row];
    }
    moved_ = __any_sync(cuda::kWholeWarp, moves[0] || moves[1]);
  }

  __device__ __forceinline__ float ShiftOf(int row) const {
    return -reference_[row] * scale_log2_ - kHeadroom;
  }

  // The largest exponent that Try takes.
  __device__ __forceinline__ float LimitOf(int row, float slack, float ceiling) const {
    return fminf(slack - kHeadroom, fmaf(ceiling, scale_log2_, ShiftOf(row)));
  }

  __device__ __forceinline__ float OffsetOf(int row) const {
    return reference_[row] == kNoScore ? 0 : reference_[row] * scale_log2_;
  }

  template <int Columns, typename Exponent>
  __device__ __forceinline__ void ToProbabilities(cuda::Fragment<Columns>& scores,
                                                  const float (&offset)[2], Exponent exponent) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float shift = -offset[row] - kHeadroom;
      float sum = 0;
#pragma unroll
      for (int slot = 0; slot < scores.kSlots; ++slot) {
        float& x = scores.at(row, slot);
        x = cuda::Exp2(exponent(x, shift));
        sum = slot == 0 ? x : sum + x;
      }
      sum_[row] = fmaf(sum_[row], decay_[row], sum);
    }
  }

  const float scale_;
  const float scale_log2_;
  float reference_[2];
  float sum_[2];  // The sums over this thread's slots.
  float decay_[2];
  bool moved_;
};

}  // namespace attnd::hopper
