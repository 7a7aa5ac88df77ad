// Sets up the process's log.
#pragma once

#include <string>

namespace attnd::telemetry {

// Sends spdlog's default logger to standard error, and gRPC's own messages to it at debug level.
void StartLogging(const std::string& level);

}  // namespace attnd::telemetry
