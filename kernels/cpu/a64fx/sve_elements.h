// Converts SVE vectors between f32 and the stored types. Loads widen and stores narrow, so a
// vector's lanes are the same elements in every type.
#pragma once

#include <cstdint>

#include "kernels/api/dtype.h"
#include "kernels/cpu/a64fx/sve_vectors.h"

namespace attnd::a64fx::sve {

// Turns sign-extended e4m3 codes, in lanes of either size, into f16 values 1 / kFp8Unit as large.
// Shifted, a code's top exponent bit is a copy of its sign. That bit must be 0, or 1 for NaN, which
// is the only code from which adding 1 carries into it.
template <typename Codes>
ATTND_SHARED svfloat16_t Fp8AsF16(Codes codes) {
  const Codes shifted = svlsl_x(All(), codes, 7);
  const Codes wrong = svand_x(All(), svadd_x(All(), shifted, 0x80), 0x4000);
  return svreinterpret_f16(sveor_x(All(), shifted, wrong));
}

// Reads the `active` lanes of the vector with that index. fp8 comes divided by kFp8Unit.
template <DType Type>
ATTND_SHARED Floats LoadAs(svbool_t active, const char* from, int64_t vector = 0) {
  if constexpr (Type == DType::kF32) {
    return svld1_vnum(active, reinterpret_cast<const float*>(from), vector);
  } else if constexpr (IsQuantized(Type)) {
    const Ints codes = svld1sb_vnum_s32(active, reinterpret_cast<const int8_t*>(from), vector);
    if constexpr (Type == DType::kFp8) return svcvt_f32_x(All(), Fp8AsF16(codes));
    return svcvt_f32_x(All(), codes);
  } else {
    const Bits halves = svld1uh_vnum_u32(active, reinterpret_cast<const uint16_t*>(from), vector);
    if constexpr (Type == DType::kF16) return svcvt_f32_x(All(), svreinterpret_f16(halves));
    return svreinterpret_f32(svlsl_x(All(), halves, 16));
  }
}

// Drops the low Dropped bits, rounding to nearest with ties to even.
template <int Dropped>
ATTND_SHARED Bits RoundOff(Bits bits) {
  const Bits odd = svand_x(All(), svlsr_x(All(), bits, Dropped), 1);
  const Bits half = svadd_x(All(), odd, (1U << (Dropped - 1)) - 1);
  return svlsr_x(All(), svadd_x(All(), bits, half), Dropped);
}

ATTND_SHARED svbool_t IsNaN(Floats x) { return svcmpuo(All(), x, x); }

// Writes the `active` lanes in a float type, rounded as StoreElement does.
template <DType Type>
ATTND_SHARED void StoreAs(svbool_t active, char* to, Floats x) {
  auto* halves = reinterpret_cast<uint16_t*>(to);
  if constexpr (Type == DType::kF32) {
    svst1(active, reinterpret_cast<float*>(to), x);
  } else if constexpr (Type == DType::kF16) {
    svst1h(active, halves, svreinterpret_u32(svcvt_f16_x(All(), x)));
  } else {
    svst1h(active, halves, svsel(IsNaN(x), svdup_u32(0x7fc0), RoundOff<16>(svreinterpret_u32(x))));
  }
}

}  // namespace attnd::a64fx::sve
