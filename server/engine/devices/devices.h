// Finds and opens the devices that --device names.
#pragma once

#include <string>
#include <vector>

#include "kernels/api/backend.h"

namespace attnd::engine {

// Each name is "auto", "cpu", "cuda:N" or "hip:N". "auto" is every GPU that opens, or the CPU when
// there is none. A device that is named twice is opened once.
absl::StatusOr<std::vector<Backend>> OpenDevices(const std::vector<std::string>& names,
                                                 const BackendOptions& options);

}  // namespace attnd::engine
