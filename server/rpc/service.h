// Serves the methods of attnd.v1.Attnd on the transport: admission, metrics and the status code.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "server/rpc/handlers/call.h"
#include "server/rpc/stream_slots.h"
#include "server/telemetry/metrics.h"

namespace attnd::rpc {

inline constexpr const char* kServiceName = "attnd.v1.Attnd";

std::vector<Method> UnaryMethods();

// Thread-safe.
class Service {
 public:
  struct Endpoint {
    Method method;
    telemetry::MethodMetrics series;
  };

  // `after_step` is called when a stream has answered, on one of the transport's threads.
  Service(Services services, telemetry::Metrics& metrics, std::function<void()> after_step);

  // Null for a path of another service.
  const Endpoint* Find(const std::string& path) const;
  absl::StatusOr<Route> Open(const Endpoint& endpoint, ServerCall& call, store::Identity& caller);

 private:
  class MethodHandler;

  const Services services_;
  const std::function<void()> after_step_;
  StreamSlots streams_;
  absl::node_hash_map<std::string, Endpoint> endpoints_;
};

}  // namespace attnd::rpc
