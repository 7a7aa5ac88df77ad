#include "kernels/cpu/x86/avx512_dots.h"
#include "kernels/cpu/x86/micro_kernels.h"

namespace attnd::x86 {
namespace {

struct Bf16Dots {
  using Sums = float __attribute__((vector_size(64)));
  using Pairs = int32_t __attribute__((vector_size(64)));

  ATTND_SHARED static void Add(Sums& sums, Pairs a, Pairs b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  }
};

}  // namespace

cpu::DotKernels Avx512Bf16Kernels() { return Avx512Bf16Table<Bf16Dots>("x86-avx512-bf16"); }

}  // namespace attnd::x86
