// The int8 kernels for 512-bit SVE.
#pragma once

#include "kernels/cpu/simd/dot_kernels.h"

namespace attnd::a64fx::sve {

// They are built for vectors of this length, so call them only where that is present.
inline constexpr int kSdotBits = 512;

cpu::DotKernels SixRowKernels();
cpu::DotKernels FiveRowKernels();

}  // namespace attnd::a64fx::sve
