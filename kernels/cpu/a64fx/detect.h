// What this processor offers of Arm's Scalable Vector Extension. This code is built for every
// architecture's baseline, so it is safe to call anywhere.
#pragma once

#include <string>
#include <vector>

#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::a64fx {

// The length of a vector: a multiple of 128 up to 2048, or 0 without SVE. Threads inherit it.
int SveBits();

// The bytes of the smallest line in the data caches: 256 on A64FX, and 64 on most others.
int CacheLineBytes();

// The SVE form of the CPU's kernels, where it can run.
std::vector<cpu::MicroKernels> SupportedMicroKernels();

// The int8 kernels, where vectors have the length that they are built for. The first is the
// default.
std::vector<cpu::DotKernels> SupportedDotKernels();

// The text for DeviceInfo::caveat. Empty on other architectures.
std::string Caveat();

}  // namespace attnd::a64fx
