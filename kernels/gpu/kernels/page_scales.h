// Reads the scales that pages hold, which may be anywhere in f32's range, and fits them to f16's.
#pragma once

#include <cstdint>

#include "kernels/gpu/kernels/launch.h"

namespace attnd::gpu {

// A record's rotary elements are read as this much smaller, with this as their scale. bf16 rounds
// f16's largest value up, out of f16's range.
inline constexpr float kRotaryScale = 2;

ATTND_SHARED const MlaRecord& RecordAt(const CacheLayer& cache, int64_t vector) {
  return static_cast<const MlaRecord*>(cache.k)[vector];
}

ATTND_SHARED float WidenRotary(uint16_t stored) {
  return __builtin_bit_cast(float, uint32_t{stored} << 16) / kRotaryScale;
}

// The scale of an element of K or V. `scaling` is not kFixed.
ATTND_SHARED float ScaleAt(Scaling scaling, const CacheLayer& cache, bool is_key, int64_t vector,
                           int column) {
  if (scaling == Scaling::kByToken) return (is_key ? cache.k_scales : cache.v_scales)[vector];
  if (column >= MlaRecord::kLatent) return kRotaryScale;
  return RecordAt(cache, vector).scales[column / MlaRecord::kGroup];
}

// A power of two, which is a normal float, and so is its inverse.
class PowerOfTwo {
 public:
  // The largest that is not above `bound`, or else the least. `bound` is not negative.
  ATTND_SHARED explicit PowerOfTwo(float bound)
      : bits_(Clamp(__builtin_bit_cast(int32_t, bound) & (255 << 23), 1 << 23, 253 << 23)) {}

  ATTND_SHARED float value() const { return __builtin_bit_cast(float, bits_); }
  ATTND_SHARED float inverse() const { return __builtin_bit_cast(float, (254 << 23) - bits_); }

 private:
  int32_t bits_;
};

// What vectors are divided by as they are widened to f16 with their scales, of which `largest` is
// the largest. It is 1 unless they could overflow, or are all small.
ATTND_SHARED PowerOfTwo F16UnitFor(float largest) {
  return PowerOfTwo(Clamp(1.0F, largest * 0x1p-6F, largest * 0x1p10F));
}

}  // namespace attnd::gpu
