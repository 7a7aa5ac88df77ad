// The kernel that follows any other whose plan has parts.
#pragma once

#include <span>

#include "kernels/gpu/kernels/launch.h"

namespace attnd::gpu {

// `merges` is Plan::merges, which is not empty, and `on_device` is the device's copy.
Error LaunchMerge(const Arguments& arguments, std::span<const WorkItem> merges,
                  const WorkItem* on_device, StreamHandle stream);

}  // namespace attnd::gpu
