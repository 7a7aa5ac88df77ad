// NVIDIA's own attention, as a candidate for the tuner.
#pragma once

#include "kernels/nvidia/common/launch.h"

namespace attnd::cudnn {

// For one device. It runs from Hopper on, where cuDNN is installed.
cuda::KernelSpec CudnnKernel();

}  // namespace attnd::cudnn
