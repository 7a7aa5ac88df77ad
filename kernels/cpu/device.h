// Runs plans on the host's cores, and keeps pages in its memory.
#pragma once

#include <memory>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/cpu/host.h"

namespace attnd::cpu {

// Starts a worker on each seat. The kernels of its passes must be CpuKernels.
std::shared_ptr<Device> MakeDevice(const std::vector<Seat>& seats);

}  // namespace attnd::cpu
