// The server's handlers, engine and store, called as the transport would call them, with no
// connection.
#pragma once

#include <memory>
#include <string>

#include "server/rpc/handlers/call.h"

namespace attnd::fuzz {

// Its limits are low, so that small inputs reach them.
class LocalServer {
 public:
  LocalServer();

  // Blocks until the call has ended. One that is slow is cancelled.
  absl::StatusOr<std::string> Send(const rpc::Method& method, const std::string& request,
                                   bool cancelled, rpc::StreamState& stream);

  engine::Engine& engine() const { return *engine_; }
  store::Identity& caller() const { return engine_->store().quotas().IdentityNamed(""); }

 private:
  telemetry::Metrics metrics_;
  const std::unique_ptr<engine::Engine> engine_;
  const std::unique_ptr<rpc::Authenticator> authenticator_;
  const rpc::Services services_;
};

}  // namespace attnd::fuzz
