// The kernels for gfx942.
#pragma once

#include <vector>

#include "kernels/gpu/kernels/launch.h"
#include "kernels/gpu/kernels/projection.h"

namespace attnd::mi300x {

gpu::KernelSpec DecodeKernel();
gpu::KernelSpec PrefillKernel();
gpu::KernelSpec GeneralKernel();

// Both lists have the fastest first.
inline std::vector<gpu::KernelSpec> AttentionKernels() {
  return {DecodeKernel(), PrefillKernel(), GeneralKernel()};
}
std::vector<gpu::ProjectionSpec> ProjectionKernels();

// The module opens no other device.
inline bool OnAnyGfx942(const gpu::DeviceProperties& /*device*/) { return true; }

}  // namespace attnd::mi300x
