// gRPC's health service, which anyone may call.
#pragma once

#include <mutex>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "server/rpc/transport/handler.h"

namespace attnd::rpc {

// Thread-safe.
class Health {
 public:
  // Empty for a call of another service.
  std::optional<Route> Open(ServerCall& call);
  // For good.
  void Fail();

 private:
  class Probe;

  std::mutex mutex_;
  bool serving_ = true;
  absl::flat_hash_set<ServerCall*> watchers_;
};

}  // namespace attnd::rpc
