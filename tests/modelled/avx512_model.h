// The AVX-512 intrinsics of the dot-product kernels, in AVX2. Include it before those kernels: in
// their namespace, these hide the real ones. Each covers only the arguments that the kernels give.
#pragma once

#include <cstdint>
#include <cstring>

#include <immintrin.h>

#include "kernels/base/host_device.h"

// Some compilers make macros of these.
#undef _mm512_cmp_ps_mask
#undef _mm512_reduce_ps

namespace attnd::x86 {
namespace model {

template <typename Whole, typename Half>
ATTND_SHARED Whole Join(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof(whole));
  return whole;
}

ATTND_SHARED __m256 Low(__m512 x) { return reinterpret_cast<const __m256*>(&x)[0]; }
ATTND_SHARED __m256 High(__m512 x) { return reinterpret_cast<const __m256*>(&x)[1]; }
ATTND_SHARED __m256i Low(__m512i x) { return reinterpret_cast<const __m256i*>(&x)[0]; }
ATTND_SHARED __m256i High(__m512i x) { return reinterpret_cast<const __m256i*>(&x)[1]; }

// For an instruction that works within each half of its operands.
template <typename Whole, typename Instruction, typename... Operands>
ATTND_SHARED Whole ByHalves(Instruction instruction, Operands... operands) {
  return Join<Whole>(instruction(Low(operands)...), instruction(High(operands)...));
}

using Words = uint32_t __attribute__((vector_size(64)));

template <typename Vector>
ATTND_SHARED Vector Keep(__mmask16 mask, Vector x) {
  const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words kept = -(((Words{} + mask) >> lanes) & 1);
  return reinterpret_cast<Vector>(reinterpret_cast<Words>(x) & kept);
}

// Rounds to even, and takes denormals for 0.
inline uint16_t ToBf16(float x) {
  uint32_t bits = 0;
  std::memcpy(&bits, &x, sizeof(bits));
  if ((bits & 0x7f800000) == 0) return (bits >> 16) & 0x8000;
  if ((bits & 0x7fffffff) > 0x7f800000) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

}  // namespace model

// NOLINTBEGIN(bugprone-reserved-identifier)
inline __m512 _mm512_set1_ps(float x) { return x - __m512{}; }
inline void _mm512_store_si512(void* to, __m512i x) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof(x) != 0) __builtin_trap();
  std::memcpy(to, &x, sizeof(x));
}

inline __m512 _mm512_loadu_ps(const void* from) {
  __m512 x;
  std::memcpy(&x, from, sizeof(x));
  return x;
}

ATTND_SHARED __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int predicate) {
  if (predicate != _CMP_NLT_UQ) __builtin_trap();
  return _mm256_movemask_ps(_mm256_cmp_ps(model::Low(a), model::Low(b), _CMP_NLT_UQ)) |
         _mm256_movemask_ps(_mm256_cmp_ps(model::High(a), model::High(b), _CMP_NLT_UQ)) << 8;
}

ATTND_SHARED __m512 _mm512_reduce_ps(__m512 x, int rounding) {
  if (rounding != (_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)) __builtin_trap();
  return x - model::ByHalves<__m512>([](__m256 half) { return _mm256_floor_ps(half); }, x);
}

// x 2^floor(power), for powers within f32's normal range.
ATTND_SHARED __m512 _mm512_maskz_scalef_ps(__mmask16 mask, __m512 x, __m512 power) {
  const auto whole = [](__m256 half) { return _mm256_cvtps_epi32(_mm256_floor_ps(half)); };
  const auto exponents = model::ByHalves<model::Words>(whole, power) + 127;
  return model::Keep(mask, x * reinterpret_cast<__m512>(exponents << 23));
}

inline __m512 _mm512_maskz_cvtph_ps(__mmask16 mask, __m256i x) {
  return model::Keep(mask, model::Join<__m512>(_mm256_cvtph_ps(_mm256_castsi256_si128(x)),
                                               _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))));
}

inline __m512i _mm512_maskz_cvtepu16_epi32(__mmask16 mask, __m256i x) {
  return model::Keep(mask,
                     model::Join<__m512i>(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)),
                                          _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1))));
}

inline __m512i _mm512_maskz_cvtps_epi32(__mmask16 mask, __m512 x) {
  return model::Keep(
      mask, model::ByHalves<__m512i>([](__m256 half) { return _mm256_cvtps_epi32(half); }, x));
}

inline __m512i _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  uint16_t __attribute__((vector_size(64))) halves = {};
  for (int i = 0; i < 16; ++i) {
    halves[i] = model::ToBf16(low[i]);
    halves[16 + i] = model::ToBf16(high[i]);
  }
  return reinterpret_cast<__m512i>(halves);
}

inline __m512i _mm512_packs_epi32(__m512i a, __m512i b) {
  return model::ByHalves<__m512i>([](auto x, auto y) { return _mm256_packs_epi32(x, y); }, a, b);
}

inline __m512i _mm512_packs_epi16(__m512i a, __m512i b) {
  return model::ByHalves<__m512i>([](auto x, auto y) { return _mm256_packs_epi16(x, y); }, a, b);
}

inline __m512i _mm512_packus_epi16(__m512i a, __m512i b) {
  return model::ByHalves<__m512i>([](auto x, auto y) { return _mm256_packus_epi16(x, y); }, a, b);
}

inline __m512i _mm512_maskz_permutexvar_epi32(__mmask16 mask, __m512i order, __m512i x) {
  model::Words lanes = {};
  for (int i = 0; i < 16; ++i) {
    lanes[i] = reinterpret_cast<model::Words>(x)[reinterpret_cast<model::Words>(order)[i] % 16];
  }
  return model::Keep(mask, reinterpret_cast<__m512i>(lanes));
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace attnd::x86
