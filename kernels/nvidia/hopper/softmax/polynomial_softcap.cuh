// Softcap for scores that are small against the cap, as nearly all are.
#pragma once

#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::hopper {

// tanh x as x (1 + kCube x^2 + kFifth x^4), a minimax fit within a relative 2e-5 up to x = 0.45.
// Most of it fits in the time that the exponentials take anyway. It rises everywhere, so the
// largest q.k gives the largest score, and hidden keys stay hidden.
class PolynomialSoftcap {
 public:
  PolynomialSoftcap() = default;
  __device__ __forceinline__ PolynomialSoftcap(float scale, float cap, bool alibi) {
    const float square = scale / cap * (scale / cap);
    scale_log2_ = scale * cuda::kLog2E;
    inner_ = kCube / (2 * kFifth) / square;
    outer_ = (1 / kFifth - kCube * kCube / (4 * kFifth * kFifth)) / square / square;
    fifth_ = kFifth * scale_log2_ * square * square;
    const bool in_range = cap >= 20 && cap <= 700 && square > 1e-12f && square < 1e6f;
    reach_ = alibi ? 0 : (in_range ? kReach * cap : (cap == 0 ? -1 : 0));
  }

  __device__ __forceinline__ bool usable() const { return reach_ > 0; }
  __device__ __forceinline__ float reach() const { return reach_; }
  // Whether scores are only scaled.
  __device__ __forceinline__ bool absent() const { return reach_ < 0; }

  // A score in base 2, plus `shift`. With the square completed, no step reads three registers,
  // which would wait for those that wgmma reads.
  __device__ __forceinline__ float operator()(float dot, float shift) const {
    const float base = fmaf(dot, dot, inner_);
    return fmaf(fmaf(base, base, outer_) * dot, fifth_, shift);
  }

  __device__ __forceinline__ float ScoreOf(float dot) const { return cuda::kLn2 * (*this)(dot, 0); }
  // The factor that turns q.k into base 2, where the cap is absent.
  __device__ __forceinline__ float scale_log2() const { return scale_log2_; }

  // Whether the polynomial is accurate enough for a row with this reference, so long as no score is
  // above its reach.
  __device__ __forceinline__ bool Suits(float reference) const { return reference >= 12 - reach_; }

  // Whether the polynomial is accurate enough for a row of a tile whose largest score is `top`. No
  // score may lie above its reach, and a score below that range must have a probability under e^-12
  // of the row's largest, so that its error cannot show.
  __device__ __forceinline__ bool Serves(float top, float reference) const {
    return (top <= reach_) & ((top == kNoScore) | Suits(fmaxf(reference, top)));
  }

 private:
  static constexpr float kCube = -0.33249298f;
  static constexpr float kFifth = 0.11944442f;
  static constexpr float kReach = 0.4219f;  // tanh 0.45

  float scale_log2_;
  float inner_;
  float outer_;
  float fifth_;
  float reach_;
};

}  // namespace attnd::hopper
