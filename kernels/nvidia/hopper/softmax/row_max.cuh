// The largest scores of a thread's two rows.
#pragma once

#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::hopper {

// Hopper compares three integers in one instruction, but only two floats. Read as signed integers,
// floats give their maximum if it is not negative. If it is, that is the least unsigned one.
//
// Each step of a chain waits for the one before it, but a further chain costs instructions.
template <int Columns, int Chains = 1>
class RowMaxima {
 public:
  __device__ __forceinline__ explicit RowMaxima(cuda::Fragment<Columns>& scores) : scores_(scores) {
    own_[0] = Fold(0, Greatest);
    own_[1] = Fold(1, Greatest);
  }

  // The largest of this thread's own scores and 0.
  __device__ __forceinline__ float Bound(int row) const {
    return __int_as_float(max(own_[row], 0));
  }

  // The rows' largest scores where those are not negative. The whole warp calls this.
  __device__ __forceinline__ void Guess(float (&top)[2]) const {
    top[0] = __int_as_float(OverQuad(own_[0], Greatest));
    top[1] = __int_as_float(OverQuad(own_[1], Greatest));
  }

  // Corrects the result of Guess. The whole warp calls this.
  __device__ __forceinline__ void Mend(float (&top)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int least = OverQuad(Fold(row, Least), Least);
      if (signbit(top[row])) top[row] = __int_as_float(least);
    }
  }

  __device__ __forceinline__ void Find(float (&top)[2]) const {
    Guess(top);
    if (__any_sync(cuda::kWholeWarp, signbit(top[0]) | signbit(top[1]))) Mend(top);
  }

 private:
  using BestOfThree = int(int, int, int);
  static __device__ __forceinline__ int Greatest(int a, int b, int c) {
    return __vimax3_s32(a, b, c);
  }
  static __device__ __forceinline__ int Least(int a, int b, int c) { return __vimin3_u32(a, b, c); }

  __device__ __forceinline__ int Fold(int row, BestOfThree best_of) const {
    const auto bits = [&](int slot) { return __float_as_int(scores_.at(row, slot)); };
    int best[Chains];
#pragma unroll
    for (int pair = 0; pair < scores_.kSlots / 2; ++pair) {
      int& own = best[pair % Chains];
      own = best_of(pair < Chains ? bits(2 * pair) : own, bits(2 * pair), bits(2 * pair + 1));
    }
    static_assert(Chains <= 2);
    return Chains == 1 ? best[0] : best_of(best[0], best[0], best[Chains - 1]);
  }

  static __device__ __forceinline__ int OverQuad(int own, BestOfThree best_of) {
    const auto from = [&](int mask) { return __shfl_xor_sync(cuda::kWholeWarp, own, mask); };
    return best_of(best_of(own, own, from(1)), from(2), from(3));
  }

  cuda::Fragment<Columns>& scores_;
  int own_[2];
};

}  // namespace attnd::hopper
