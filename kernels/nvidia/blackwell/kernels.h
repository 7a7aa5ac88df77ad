// The kernels written in CUDA Tile, for Blackwell and Hopper. They take f16 and bf16, head sizes up
// to 128 that are multiples of 8, and every option but softcap and ALiBi.
#pragma once

#include <vector>

#include "kernels/nvidia/common/launch.h"

namespace attnd::blackwell {

// One for each of the device's tiles, the default first. The tuner chooses among them.
std::vector<cuda::KernelSpec> TileKernels(const cudaDeviceProp& device);

// For bench/ladder.py: those tiles and the small one, with each choice of optimisations switched
// off. They take f16 only.
std::vector<cuda::KernelSpec> LadderKernels(const cudaDeviceProp& device);

}  // namespace attnd::blackwell
