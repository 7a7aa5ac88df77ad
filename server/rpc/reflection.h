// gRPC's reflection service, from which tools such as grpcurl learn the API.
#pragma once

#include "server/rpc/stream_slots.h"
#include "server/rpc/transport/handler.h"

namespace attnd::rpc {

// Thread-safe.
class Reflection {
 public:
  // Its versions v1 and v1alpha have the same messages.
  static bool Serves(const std::string& path);
  absl::StatusOr<Route> Open(ServerCall& call);

 private:
  // Each may hold a response of tens of kilobytes outside the queue.
  static constexpr int64_t kMostStreams = 63;

  StreamSlots streams_{kMostStreams};
};

}  // namespace attnd::rpc
