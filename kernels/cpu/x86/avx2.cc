#include <immintrin.h>

#include "kernels/cpu/simd/vector/vector_kernels.h"
#include "kernels/cpu/x86/micro_kernels.h"

namespace attnd::x86 {
namespace {

// 12 sums and 4 operands fill the 16 registers: 12 multiply-adds for 7 loads.
struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kStrip = 4;
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Halves = uint16_t __attribute__((vector_size(16)));
  using Shorts = int16_t __attribute__((vector_size(32)));

  static Floats InRegister(Floats x) {
    asm("" : "+v"(x));
    return x;
  }

  static Ints IntsAt(const char* bytes) {
    return reinterpret_cast<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes)));
  }

  static Shorts ShortsAt(const char* bytes) {
    return reinterpret_cast<Shorts>(
        _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
  }

  static Floats FromF16(Halves halves) {
    return _mm256_cvtph_ps(reinterpret_cast<__m128i>(halves));
  }

  static Halves ToF16(Floats floats) {
    return reinterpret_cast<Halves>(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

cpu::MicroKernels Avx2MicroKernels() { return cpu::VectorKernels<Avx2>::Table("x86-avx2"); }

}  // namespace attnd::x86
