// The check that both ends make before they share memory by default.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

namespace attnd {

// Whether the peer of a Unix socket runs as this process's user.
inline bool IsSameUser(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

}  // namespace attnd
