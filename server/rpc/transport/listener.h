// The listening sockets of one address.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/descriptor.h"

namespace attnd::rpc {

struct Listeners {
  std::vector<Descriptor> sockets;  // They do not block.
  int port = 0;
};

// Listens on each address of HOST:PORT, at one port. Port 0 takes a free one. A wildcard host takes
// both IPv4 and IPv6.
absl::StatusOr<Listeners> Listen(const std::string& address);

// The address of a connected socket's other end.
std::string PeerOf(int socket);

}  // namespace attnd::rpc
