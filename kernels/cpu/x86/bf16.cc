#include "kernels/cpu/x86/avx512_dots.h"
#include "kernels/cpu/x86/bf16_dots.h"
#include "kernels/cpu/x86/micro_kernels.h"

namespace attnd::x86 {
namespace {

struct Owner;

}  // namespace

cpu::DotKernels Avx512Bf16Kernels() { return Avx512Bf16Table<Bf16Dots<Owner>>("x86-avx512-bf16"); }

}  // namespace attnd::x86
