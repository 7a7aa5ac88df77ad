#include "kernels/cpu/x86/avx512_dots.h"
#include "kernels/cpu/x86/micro_kernels.h"

namespace attnd::x86 {
namespace {

struct Dots {
  using Sums = int32_t __attribute__((vector_size(64)));

  // With the intrinsic, GCC 12 copies every sum to another register and back.
  ATTND_SHARED static void Add(Sums& sums, Sums unsigned_bytes, Sums signed_bytes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  }
};

}  // namespace

cpu::DotKernels VnniKernels() { return VnniTable<Dots>("x86-vnni-int8"); }

}  // namespace attnd::x86
