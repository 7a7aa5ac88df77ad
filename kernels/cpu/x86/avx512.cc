#include <immintrin.h>

#include "kernels/cpu/simd/vector/vector_kernels.h"
#include "kernels/cpu/x86/micro_kernels.h"

namespace attnd::x86 {
namespace {

// 24 multiply-adds for 11 loads. A panel's Q is 24 KiB at D = 128, so it stays in L1.
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kStrip = 8;
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Halves = uint16_t __attribute__((vector_size(32)));
  using Shorts = int16_t __attribute__((vector_size(64)));

  static Floats InRegister(Floats x) {
    asm("" : "+v"(x));
    return x;
  }

  static Ints IntsAt(const char* bytes) {
    return reinterpret_cast<Ints>(_mm512_maskz_cvtepi8_epi32(
        0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
  }

  static Shorts ShortsAt(const char* bytes) {
    return reinterpret_cast<Shorts>(
        _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes))));
  }

  static Floats FromF16(Halves halves) {
    return _mm512_maskz_cvtph_ps(0xffff, reinterpret_cast<__m256i>(halves));
  }

  static Halves ToF16(Floats floats) {
    return reinterpret_cast<Halves>(
        _mm512_maskz_cvtps_ph(0xffff, floats, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

cpu::MicroKernels Avx512MicroKernels() { return cpu::VectorKernels<Avx512>::Table("x86-avx512"); }

}  // namespace attnd::x86
