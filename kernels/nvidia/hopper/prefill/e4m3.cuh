// Scaling and rounding to e4m3.
#pragma once

#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::hopper {

// The scale that makes `largest` e4m3's largest value. Its inverse is finite.
__device__ __forceinline__ float E4m3ScaleFor(float largest) {
  return fmaxf(largest * (1 / 448.0f), 1e-36f);
}

// `a` is the lowest byte.
__device__ __forceinline__ uint32_t PackE4m3(float a, float b, float c, float d) {
  uint32_t codes;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
}

// Approximates 2^x directly in e4m3. A code's exponent and mantissa, read as one integer, are
// nearly 8 log2 of its value, so rounding 8x gives the code with no exponential. That is off by
// 3.1% in the mean square, against 2.7% for exact rounding. At kTop the error is at its mean, so it
// has no bias against the largest probability.
struct ProbabilityCode {
  static constexpr float kTop = 126;
  static constexpr float kTopValue = 448;
  static constexpr float kPerOctave = 8;
  // Codes are given in this unit, which is f16's least step. Converting to f16 then rounds them to
  // integers, and raises negative ones to 0.
  static constexpr float kUnit = 0x1p-24f;

  // `a` is the lowest byte. None is above kTop.
  static __device__ __forceinline__ uint32_t Pack(float a, float b, float c, float d) {
    const auto pair = [](float low, float high) {
      uint32_t halves;
      asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(high), "f"(low));
      return halves;
    };
    return __byte_perm(pair(a, b), pair(c, d), 0x6420);
  }
};

// Two elements of f16 or bf16.
__device__ __forceinline__ float2 Unpack(bool half, uint32_t pair) {
  if (half) return __half22float2(reinterpret_cast<const __half2&>(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

}  // namespace attnd::hopper
