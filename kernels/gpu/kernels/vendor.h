// The code in this folder is compiled once for each vendor. CUDA and HIP mostly differ by a prefix,
// which ATTND_GPU(Malloc) adds. The vendor's header has the rest.
#pragma once

#if defined(__HIP__) || defined(__HIP_PLATFORM_AMD__)
#include "kernels/mi300x/common/vendor.h"
#else
#include "kernels/nvidia/common/vendor.h"
#endif

namespace attnd::gpu {

using Error = ATTND_GPU(Error_t);
using StreamHandle = ATTND_GPU(Stream_t);
using EventHandle = ATTND_GPU(Event_t);
inline constexpr Error kSuccess = ATTND_GPU(Success);

}  // namespace attnd::gpu
