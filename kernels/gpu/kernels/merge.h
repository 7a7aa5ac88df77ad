// The kernel that follows any other whose plan has parts.
#pragma once

#include "kernels/gpu/kernels/launch.h"

namespace attnd::gpu {

// `merges` is the device's copy of Plan::merges, which is not empty.
Error LaunchMerge(const Arguments& arguments, const WorkItem* merges, uint32_t count,
                  int32_t most_splits, StreamHandle stream);

}  // namespace attnd::gpu
