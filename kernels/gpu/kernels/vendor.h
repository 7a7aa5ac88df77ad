// The code in this folder is compiled once for each vendor. CUDA and HIP mostly differ by a prefix,
// which ATTND_GPU(Malloc) adds. The vendor's header, which the module's build names, has the rest.
#pragma once

#include ATTND_VENDOR_RUNTIME_HEADER

namespace attnd::gpu {

using Error = ATTND_GPU(Error_t);
using StreamHandle = ATTND_GPU(Stream_t);
using EventHandle = ATTND_GPU(Event_t);
inline constexpr Error kSuccess = ATTND_GPU(Success);

}  // namespace attnd::gpu
