// The host side of an NVIDIA GPU: its lanes, and the Device that the engine sees.
#pragma once

#include <span>

#include "kernels/api/backend.h"
#include "kernels/cuda/launch.h"

namespace attnd::cuda {

// Offers those of `kernels` that run on the device, in the same order.
absl::StatusOr<Backend> OpenDevice(int index, const BackendOptions& options,
                                   std::span<const KernelSpec> kernels);

}  // namespace attnd::cuda
