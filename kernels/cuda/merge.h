// The kernel that follows any other whose plan has parts.
#pragma once

#include "kernels/cuda/launch.h"

namespace attnd::cuda {

// `merges` is the device's copy of Plan::merges, which is not empty.
cudaError_t LaunchMerge(const Arguments& arguments, const WorkItem* merges, uint32_t count,
                        int32_t most_parts, cudaStream_t stream);

}  // namespace attnd::cuda
