// The kernel for sequences with few queries, which is bound by reading K and V. sm_80 and later.
#pragma once

#include "kernels/nvidia/common/launch.h"

namespace attnd::cuda {

KernelSpec DecodeKernel();
// The same code for prefill with index lists, where every item has one query.
KernelSpec SparsePrefillKernel();

}  // namespace attnd::cuda
