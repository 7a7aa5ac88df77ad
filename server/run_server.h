// Wires the server's parts together and serves until SIGTERM or SIGINT.
#pragma once

#include <string>
#include <vector>

#include "kernels/api/backend.h"

namespace attnd {

// Opens the devices that --device names.
using DeviceOpener = absl::StatusOr<std::vector<Backend>> (*)(const std::vector<std::string>& names,
                                                              const BackendOptions& options);

// The body of main(). Call it before any thread starts. A failure ends the process.
int RunServer(int argc, const char* const* argv, DeviceOpener open_devices);

}  // namespace attnd
