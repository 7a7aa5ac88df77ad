// Attention for several callers whose tensors lie apart in the GPU's memory.
#pragma once

#include <memory>

#include "kernels/api/operation.h"
#include "kernels/gpu/call.h"

namespace attnd::gpu {

// One kernel gathers all the inputs before attention, and one scatters all the outputs after it.
// The work borrows both arguments.
std::unique_ptr<Work> MakeWork(const Call& call, const GatheredAttentionOp& operation);

}  // namespace attnd::gpu
