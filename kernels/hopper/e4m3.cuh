// Scaling and rounding to e4m3.
#pragma once

#include "kernels/cuda/fragment.cuh"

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

// Two elements of f16 or bf16.
__device__ __forceinline__ float2 Unpack(bool half, uint32_t pair) {
  if (half) return __half22float2(reinterpret_cast<const __half2&>(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

}  // namespace attnd::hopper
