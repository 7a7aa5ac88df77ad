// The host side of a GPU: its stream contexts, and the Device that the engine sees.
#pragma once

#include <functional>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/gpu/kernels/latent/launch.h"
#include "kernels/gpu/kernels/launch.h"
#include "kernels/gpu/kernels/projection.h"
#include "kernels/gpu/kernels/select/launch.h"

namespace attnd::gpu {

// What a vendor's module knows of one of its GPUs.
struct Description {
  int index = 0;
  DeviceProperties properties{};
  // Its topology has up to kMaxDomains equal domains. The model, memory and stream contexts are
  // left to OpenDevice.
  DeviceInfo info;
  std::vector<KernelSpec> kernels;  // Fastest first.
  std::vector<ProjectionSpec> projection_kernels;
  std::vector<ScoreSpec> score_kernels;  // For Select, beside the general one.
  HeadProductLauncher multiply_heads = LaunchHeadProduct;
  // Serves Device::ReadCounters. May be empty.
  std::function<absl::StatusOr<std::vector<CacheCounts>>()> read_counters;
};

// Those of the kernels that run on the device, in the same order, and no runtime. It needs no GPU.
Backend Offer(const Description& gpu);

// The offer, with its runtime.
absl::StatusOr<Backend> OpenDevice(const Description& gpu, const BackendOptions& options);

}  // namespace attnd::gpu
