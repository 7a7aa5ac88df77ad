#include <immintrin.h>

#include "kernels/cpu/vector_kernels.h"
#include "kernels/x86/micro_kernels.h"

namespace attnd::x86 {
namespace {

// 24 multiply-adds for 11 loads. A panel's Q is 24 KiB at D = 128, so it stays in L1.
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kStrip = 8;
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Halves = uint16_t __attribute__((vector_size(32)));

  static Floats FromF16(Halves halves) {
    return _mm512_maskz_cvtph_ps(0xffff, reinterpret_cast<__m256i>(halves));
  }
};

}  // namespace

cpu::MicroKernels Avx512MicroKernels() { return cpu::VectorKernels<Avx512>::Table("x86-avx512"); }

}  // namespace attnd::x86
