// The x86 forms of the CPU's kernels.
#pragma once

#include <vector>

#include "kernels/cpu/micro_kernels.h"

namespace attnd::x86 {

// Those that this processor runs, fastest first. Empty on other architectures.
std::vector<cpu::MicroKernels> SupportedMicroKernels();

// Each is built with its own instruction set, so call it only where that is present.
cpu::MicroKernels Avx512MicroKernels();
cpu::MicroKernels Avx2MicroKernels();

}  // namespace attnd::x86
