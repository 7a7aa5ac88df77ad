// The kernel for sequences with few queries, which is bound by reading K and V. sm_80 and later.
#pragma once

#include "kernels/nvidia/common/launch.h"

namespace attnd::cuda {

KernelSpec DecodeKernel();

}  // namespace attnd::cuda
