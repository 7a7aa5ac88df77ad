// The running softmax of a thread's two rows, over unscaled scores.
#pragma once

#include <type_traits>

#include "kernels/cuda/fragment.cuh"

namespace attnd::hopper {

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

  // Turns scores into weights.
  template <int Columns>
  __device__ __forceinline__ void Absorb(cuda::Fragment<Columns>& scores) {
    const float top[2] = {scores.RowMax(0), scores.RowMax(1)};
    float offset[2];
    MoveReferences(top, offset);

    // One fused multiply-add scales a score and takes off the reference, but the offset in it has
    // been rounded. Where it is so large that this shows, the reference is taken off first.
    if (__any_sync(cuda::kWholeWarp, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargeOffset)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float first = fabsf(offset[row]) > kLargeOffset ? reference_[row] : 0;
        if (first != 0) offset[row] = 0;
#pragma unroll
        for (int slot = 0; slot < scores.kSlots; ++slot) scores.at(row, slot) -= first;
      }
    }

    Weigh(scores, offset, [this](float) { return scale_log2_; });
  }

  // The same where a score, in base 2, is x factor(x). `top` are the rows' largest scores, and no
  // reference may be large.
  template <int Columns, typename Factor>
  __device__ __forceinline__ void Absorb(cuda::Fragment<Columns>& scores, const float (&top)[2],
                                         Factor factor) {
    float offset[2];
    MoveReferences(top, offset);
    Weigh(scores, offset, factor);
  }

  // Brings the output of the earlier tiles to the references of the last Absorb.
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

  // What has become of a weight that was taken against an earlier reference.
  __device__ __forceinline__ float DecaySince(int row, float earlier) const {
    return earlier == kNoScore ? 0 : cuda::Exp2((earlier - reference_[row]) * scale_log2_);
  }

  // The score against which the row's weights were taken, and their sum.
  __device__ __forceinline__ float2 State(int row) const {
    return {fmaf(reference_[row], scale_, kHeadroom * cuda::kLn2), cuda::QuadSum(sum_[row])};
  }

 private:
  static constexpr float kSlack = 8;
  // bf16 weights are kept at most 1, since its values reach f32's limit. f16 values are too small
  // to overflow a sum, and its weights need the range.
  static constexpr float kHeadroom = std::is_same_v<T, __half> ? 0 : kSlack;
  // Below this, an offset's rounding changes a weight by at most 2^-15.
  static constexpr float kLargeOffset = 1024;

  // A row's reference moves only when a score passes it by more than a factor of 2^kSlack, so after
  // the first tiles nearly all skip the branch in Rescale.
  __device__ __forceinline__ void MoveReferences(const float (&top)[2], float (&offset)[2]) {
    const bool moves[2] = {(top[0] - reference_[0]) * scale_log2_ > kSlack,
                           (top[1] - reference_[1]) * scale_log2_ > kSlack};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      decay_[row] = moves[row] ? cuda::Exp2((reference_[row] - top[row]) * scale_log2_) : 1;
      if (moves[row]) reference_[row] = top[row];
      offset[row] = reference_[row] == kNoScore ? 0 : reference_[row] * scale_log2_;
    }
    moved_ = __any_sync(cuda::kWholeWarp, moves[0] || moves[1]);
  }

  template <int Columns, typename Factor>
  __device__ __forceinline__ void Weigh(cuda::Fragment<Columns>& scores, const float (&offset)[2],
                                        Factor factor) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float shift = -offset[row] - kHeadroom;
      float sum = 0;
#pragma unroll
      for (int slot = 0; slot < scores.kSlots; ++slot) {
        float& x = scores.at(row, slot);
        x = cuda::Exp2(fmaf(x, factor(x), shift));
        sum = slot == 0 ? x : sum + x;
      }
      sum_[row] = fmaf(sum_[row], decay_[row], sum);
    }
  }

  const float scale_;
  const float scale_log2_;
  float reference_[2];
  float sum_[2];  // Of this thread's slots.
  float decay_[2];
  bool moved_;
};

}  // namespace attnd::hopper
