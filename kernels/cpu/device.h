// Runs plans on the host's cores, and keeps pages in its memory.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/cpu/host/host.h"
#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// Roughly what one core of a busy server does.
struct CoreRates {
  explicit CoreRates(const MicroKernels& micro) : flops_per_second(7e9 * micro.lanes) {}

  double flops_per_second;
  double bytes_per_second = 8e9;
};

// Starts a worker on each slot. It stores tokens and packs operands with `micro`, and runs only
// CpuKernels and CpuProjectionKernels. None of those may have wider vectors than `micro`.
// Select uses `micro` too, and the first of `dots` that is exact. What the system refuses it is
// added to `warnings`.
std::shared_ptr<Device> MakeDevice(const Host& host, const MicroKernels& micro,
                                   std::span<const DotKernels> dots, const BackendOptions& options,
                                   std::vector<std::string>& warnings);

}  // namespace attnd::cpu
