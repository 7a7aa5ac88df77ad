// The mma.sync kernel that takes every option, type and head size, on sm_80 and later.
#pragma once

#include "kernels/nvidia/common/launch.h"

namespace attnd::cuda {

KernelSpec GeneralKernel();

}  // namespace attnd::cuda
