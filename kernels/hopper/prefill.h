// The wgmma and TMA kernel, for f16 and bf16 at D = 64 and 128 on sm_90.
#pragma once

#include "kernels/cuda/launch.h"

namespace attnd::hopper {

cuda::KernelSpec PrefillKernel();

}  // namespace attnd::hopper
