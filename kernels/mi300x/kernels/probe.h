// The kernel that finds where the hardware puts workgroups.
#pragma once

#include <cstdint>

#include "kernels/gpu/kernels/vendor.h"

namespace attnd::mi300x {

// Workgroup w writes the id of its XCC to xcc_ids[w].
hipError_t LaunchProbe(uint32_t* xcc_ids, uint32_t workgroups, hipStream_t stream);

}  // namespace attnd::mi300x
