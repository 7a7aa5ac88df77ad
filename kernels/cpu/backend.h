// The CPU as a device.
#pragma once

#include <span>

#include "kernels/api/backend.h"
#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// Offers a decode kernel for each of `decodes` and of `forms`, fastest first, then a kernel for
// each of `dots`, and then a tiled one for each form. Its projection kernels are listed in the same
// way. They all share one thread pool.
absl::StatusOr<Backend> OpenBackend(const BackendOptions& options,
                                    std::span<const MicroKernels> forms,
                                    std::span<const DotKernels> dots = {},
                                    std::span<const DecodeProducts> decodes = {});

// The same with every kernel that this processor can run.
absl::StatusOr<Backend> OpenBackend(const BackendOptions& options);

}  // namespace attnd::cpu
