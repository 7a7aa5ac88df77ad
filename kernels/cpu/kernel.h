// What the CPU device asks of its kernels.
#pragma once

#include "kernels/api/backend.h"
#include "kernels/cpu/micro_kernels.h"

namespace attnd::cpu {

class CpuKernel : public Kernel {
 public:
  virtual const MicroKernels& micro() const = 0;
};

}  // namespace attnd::cpu
