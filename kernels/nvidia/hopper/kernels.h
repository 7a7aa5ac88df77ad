// The kernels for Hopper (sm_90a). All take f16 and bf16, and head sizes that are multiples of 8.
#pragma once

#include "kernels/gpu/kernels/select/launch.h"
#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/plain.h"

namespace attnd::hopper {

// Head sizes up to 256.
cuda::KernelSpec PrefillKernel();
// Head sizes up to 576 and 512, which covers MLA.
cuda::KernelSpec WideKernel();
// Both products in fp8, at head sizes from 72 to 128.
cuda::KernelSpec Fp8Kernel();

// MLA decode at Dk = 576 and Dv = 512, where a sequence has up to 16 rows for each latent head.
cuda::KernelSpec LatentKernel();

// In f16 and bf16: few tokens, or few tiles, and an even number of outputs.
cuda::ProjectionSpec ProjectSplitKernel();
// In f16 and bf16: any number of tokens, and outputs that are a multiple of 8.
cuda::ProjectionSpec ProjectKernel();

// Select, with up to 64 index heads of 64 to 128 elements, and blocks that are a multiple of 16.
gpu::ScoreSpec ScoreKernel();

inline bool IsHopper(const cudaDeviceProp& device) { return device.major == 9; }

using cuda::HasAlignedHeads;
using cuda::HasPlainScores;

}  // namespace attnd::hopper
