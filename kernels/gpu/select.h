// Select on a GPU.
#pragma once

#include <memory>

#include "kernels/gpu/call.h"

namespace attnd::gpu {

// The work borrows both arguments.
std::unique_ptr<Work> MakeWork(const Call& call, const SelectOp& operation);

}  // namespace attnd::gpu
