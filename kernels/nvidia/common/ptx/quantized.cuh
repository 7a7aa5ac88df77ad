// Conversions to and from the one-byte types of a cache.
#pragma once

#include <cstdint>

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/api/dtype.h"
#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::cuda {

// Rounds to nearest and saturates. NaN stays NaN in fp8, and is 0 in int8.
__device__ __forceinline__ uint8_t Quantize(DType type, float value) {
  if (type == DType::kFp8) return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
  return static_cast<uint8_t>(max(-128, min(127, __float2int_rn(value))));
}

__device__ __forceinline__ float Dequantize(DType type, uint8_t stored) {
  if (type == DType::kInt8) return static_cast<int8_t>(stored);
  return __half2float(__half(__nv_cvt_fp8_to_halfraw(stored, __NV_E4M3)));
}

// Turns four stored bytes into two pairs of f16, exactly: bytes (0, 1) and (2, 3), or if `Crossed`,
// (0, 2) and (1, 3).
template <DType Type, bool Crossed>
__device__ __forceinline__ uint2 WidenToF16(uint32_t bytes) {
  if constexpr (Type == DType::kFp8) {
    if (Crossed) bytes = __byte_perm(bytes, 0, 0x3120);
    uint16_t low;
    uint16_t high;
    asm("mov.b32 {%0, %1}, %2;"
        : "=h"(low), "=h"(high)
        : "r"(bytes));  // Shifting would cost a step.
    const auto pair = [](uint16_t codes) {
      const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
      return reinterpret_cast<const uint32_t&>(halves);
    };
    return {pair(low), pair(high)};
  } else {
    // The f16 with bits 0x6400 + u is 1024 + u. With u = x + 128, taking 1152 from it leaves x.
    const auto pair = [&](uint32_t selector) {
      uint32_t halves = __byte_perm(bytes ^ 0x80808080, 0x64646464, selector);
      asm("sub.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x64806480));
      return halves;
    };
    return {pair(Crossed ? 0x4240 : 0x4140), pair(Crossed ? 0x4341 : 0x4342)};
  }
}

// Turns a product's left operand from bf16 into f16, a step of 16 columns at a time. A power of two
// puts each row's largest element at the top of f16's range. Every element within 2^31 of it is
// then exact. Measure all steps, settle both rows, and then convert.
class RowsToF16 {
 public:
  __device__ __forceinline__ void Measure(const uint32_t (&step)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      largest_[i % 2] = fmaxf(largest_[i % 2], fmaxf(fabsf(Low(step[i])), fabsf(High(step[i]))));
    }
  }

  // Returns what the row's products must be multiplied by.
  __device__ __forceinline__ float Settle(int row) {
    const int exponent = max((__float_as_int(QuadMax(largest_[row])) >> 23) - 127 - 14, -100);
    factors_[row] = __int_as_float((127 - exponent) << 23);
    return __int_as_float((127 + exponent) << 23);
  }

  __device__ __forceinline__ void Convert(uint32_t (&step)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      step[i] = Pack<__half>(Low(step[i]) * factors_[i % 2], High(step[i]) * factors_[i % 2]);
    }
  }

 private:
  static __device__ __forceinline__ float Low(uint32_t pair) { return __uint_as_float(pair << 16); }
  static __device__ __forceinline__ float High(uint32_t pair) {
    return __uint_as_float(pair & 0xffff0000);
  }

  float largest_[2] = {};
  float factors_[2] = {};
};

}  // namespace attnd::cuda
