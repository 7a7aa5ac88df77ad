// The Unix socket on which clients pass host memory, which gRPC cannot carry.
#pragma once

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/descriptor.h"
#include "server/rpc/auth/authenticator.h"
#include "server/store/store.h"

namespace attnd::rpc {

// One thread serves all clients, and never waits for one of them. The socket's file is removed with
// the object.
class RegionSocket {
 public:
  // Replaces a socket that nothing listens on, but no other file.
  static absl::StatusOr<std::unique_ptr<RegionSocket>> Start(const std::string& path,
                                                             store::Store& store,
                                                             const Authenticator& authenticator);
  RegionSocket(std::string path, Descriptor listener, Descriptor wakeup, store::Store& store,
               const Authenticator& authenticator);
  ~RegionSocket();

  // Absolute.
  const std::string& path() const { return path_; }

 private:
  void Work();
  void Accept(std::vector<Descriptor>& clients) const;
  // Answers one request. Returns whether the connection goes on.
  bool Serve(int client) const;

  const std::string path_;
  const Descriptor listener_;
  const Descriptor wakeup_;
  store::Store& store_;
  const Authenticator& authenticator_;
  std::thread thread_;
};

}  // namespace attnd::rpc
