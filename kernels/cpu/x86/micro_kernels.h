// The x86 forms of the CPU's kernels.
#pragma once

#include <vector>

#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::x86 {

// The micro-kernels that this processor runs, fastest first. Empty on other architectures.
std::vector<cpu::MicroKernels> SupportedMicroKernels();
// The same for the dot-product kernels. It asks the system to let this process use AMX.
std::vector<cpu::DotKernels> SupportedDotKernels();
// The same for the products that take the place of the first micro-kernels' in decode.
std::vector<cpu::DecodeProducts> SupportedDecodeProducts();

// Each is built with its own instruction set, so call it only where that is present.
cpu::MicroKernels Avx512MicroKernels();
cpu::MicroKernels Avx2MicroKernels();
cpu::DotKernels AmxInt8Kernels();
cpu::DotKernels AmxBf16Kernels();
cpu::DotKernels VnniKernels();
cpu::DotKernels Avx512Bf16Kernels();
cpu::DecodeProducts Avx512Bf16DecodeProducts();

}  // namespace attnd::x86
