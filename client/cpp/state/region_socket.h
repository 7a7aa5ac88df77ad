// Sealed memory, and the Unix socket over which it reaches the server.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/transport/connection.h"

namespace attnd::client {

struct SharedMemory {
  v1::Region region;
  std::shared_ptr<char> memory;
};

// Makes and maps request.size bytes, and registers them on the socket at `path`.
absl::StatusOr<SharedMemory> ShareMemory(const std::string& path,
                                         const v1::RegisterRegionRequest& request,
                                         const Budget& budget);

}  // namespace attnd::client
