// What the x86 forms of cpu::VectorDots share. It needs AVX-512 F, BW and DQ, and in bf16 BF16.
#pragma once

#include <bit>
#include <cstdint>

#include <immintrin.h>

#include "kernels/cpu/simd/dot_kernels.h"

namespace attnd::x86 {

// `Form` serves only to give each form its own copy of this code. The masks of all ones avoid GCC
// 12's false warning that the plain intrinsics read an uninitialised vector.
template <typename Form>
struct DotVectors {
  static constexpr int kLanes = cpu::kDotLanes;
  static constexpr bool kUnsignedProbabilities = true;
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));

  // A cubic for the fraction, within 1.1e-4. Results below 2^-64 are 0: they count for nothing
  // beside the row's largest probability, and a denormal product would take a hundred cycles.
  static Floats Exp(Floats x) {
    const Floats power = x * 1.442695041F;
    const __mmask16 counts = _mm512_cmp_ps_mask(power, _mm512_set1_ps(-64), _CMP_NLT_UQ);
    const Floats f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(
        counts, ((0.07802452F * f + 0.22606716F) * f + 0.69583354F) * f + 1, power);
  }

  template <DType Type>
  static Floats Widen(const char* from) {
    if constexpr (Type == DType::kF32) return _mm512_loadu_ps(from);
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    if constexpr (Type == DType::kF16) return _mm512_maskz_cvtph_ps(0xffff, halves);
    return reinterpret_cast<Floats>(
        reinterpret_cast<Ints>(_mm512_maskz_cvtepu16_epi32(0xffff, halves)) << 16);
  }

  static Ints Round(Floats x) {
    return reinterpret_cast<Ints>(_mm512_maskz_cvtps_epi32(0xffff, x));
  }

  template <bool Unsigned>
  static void StoreBytes(Ints a, Ints b, Ints c, Ints d, char* to) {
    const __m512i low = _mm512_packs_epi32(Raw(a), Raw(b));
    const __m512i high = _mm512_packs_epi32(Raw(c), Raw(d));
    const __m512i bytes = Unsigned ? _mm512_packus_epi16(low, high) : _mm512_packs_epi16(low, high);
    // Packing works within each quarter of a vector.
    const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    _mm512_store_si512(to, _mm512_maskz_permutexvar_epi32(0xffff, Raw(order), bytes));
  }

  static void StoreBf16(Floats a, Floats b, char* to) {
    _mm512_store_si512(to, std::bit_cast<__m512i>(_mm512_cvtne2ps_pbh(b, a)));
  }

  static __m512i Raw(Ints x) { return reinterpret_cast<__m512i>(x); }

 private:
  friend Form;
  DotVectors() = default;
};

}  // namespace attnd::x86
