// Scalar access to the elements of a typed buffer on the host.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include <fp16.h>

#include "kernels/api/dtype.h"

namespace attnd {

// e4m3 has no infinity. Its largest value is 448, and the code after that is NaN.
inline constexpr uint8_t kFp8NaN = 0x7f;

inline float FromFp8(uint8_t code) {
  const uint32_t magnitude = code & 0x7f;
  if (magnitude == kFp8NaN) return NAN;
  const float value = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F
                                    : std::bit_cast<float>((magnitude + (120 << 3)) << 20);
  return code == magnitude ? value : -value;
}

inline uint8_t ToFp8(float value) {
  if (std::isnan(value)) return kFp8NaN;
  const float magnitude = std::min(std::abs(value), 448.0F);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  // f32's step at 2^14 is a subnormal's, so the sum rounds, and its low bits are the code.
  const uint32_t code = magnitude < 0x1p-6F
                            ? std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 0xf
                            : ((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - (120 << 3);
  return code | (std::signbit(value) ? 0x80 : 0);
}

inline int8_t ToInt8(float value) {
  if (std::isnan(value)) return 0;
  return static_cast<int8_t>(std::rint(std::clamp(value, -128.0F, 127.0F)));
}

inline const void* ElementAt(DType type, const void* data, int64_t index) {
  return static_cast<const char*>(data) + index * SizeOf(type);
}

inline void* ElementAt(DType type, void* data, int64_t index) {
  return static_cast<char*>(data) + index * SizeOf(type);
}

// A quantized element is given as stored, without its scale.
inline float LoadElement(DType type, const void* data, int64_t index) {
  if (type == DType::kF32) return static_cast<const float*>(data)[index];
  if (type == DType::kFp8) return FromFp8(static_cast<const uint8_t*>(data)[index]);
  if (type == DType::kInt8) return static_cast<const int8_t*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  if (type == DType::kF16) return fp16_ieee_to_fp32_value(bits);
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// Rounds to nearest, ties to even. fp8 and int8 saturate, and int8 stores NaN as 0.
inline void StoreElement(DType type, void* data, int64_t index, float value) {
  if (type == DType::kF32) {
    static_cast<float*>(data)[index] = value;
  } else if (type == DType::kF16) {
    static_cast<uint16_t*>(data)[index] = fp16_ieee_from_fp32_value(value);
  } else if (type == DType::kFp8) {
    static_cast<uint8_t*>(data)[index] = ToFp8(value);
  } else if (type == DType::kInt8) {
    static_cast<int8_t*>(data)[index] = ToInt8(value);
  } else {
    const auto bits = std::bit_cast<uint32_t>(value);
    static_cast<uint16_t*>(data)[index] =
        std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
}

}  // namespace attnd
