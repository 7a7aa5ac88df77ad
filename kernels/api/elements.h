// Scalar access to the elements of a typed buffer on the host.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include <fp16.h>

#include "kernels/api/dtype.h"

namespace attnd {

inline float LoadElement(DType type, const void* data, int64_t index) {
  if (type == DType::kF32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  if (type == DType::kF16) return fp16_ieee_to_fp32_value(bits);
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// Rounds to nearest, ties to even.
inline void StoreElement(DType type, void* data, int64_t index, float value) {
  if (type == DType::kF32) {
    static_cast<float*>(data)[index] = value;
  } else if (type == DType::kF16) {
    static_cast<uint16_t*>(data)[index] = fp16_ieee_from_fp32_value(value);
  } else {
    const auto bits = std::bit_cast<uint32_t>(value);
    static_cast<uint16_t*>(data)[index] =
        std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
}

}  // namespace attnd
