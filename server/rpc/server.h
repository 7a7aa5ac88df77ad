// The gRPC server: the service, health and reflection on one address.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/rpc/auth/authenticator.h"
#include "server/rpc/convert/limits.h"
#include "server/rpc/health.h"
#include "server/rpc/reflection.h"
#include "server/rpc/region_socket.h"
#include "server/telemetry/metrics.h"

namespace attnd::rpc {

class Channels;
class Service;
class Transport;

struct ServerOptions {
  std::string address;        // HOST:PORT. Port 0 takes a free one.
  std::string region_socket;  // A path, or empty.
  std::string ucx_host;       // Empty for no UCX.
  int ucx_port = 0;
  int64_t poll_us = 1000;
  Seconds stall_limit{20};
  bool gpu_regions = false;
  bool same_user_regions = true;
  AuthOptions auth;
  Limits limits;
};

// Every call but health's is authenticated when its headers arrive, before it has a handler. So no
// service can forget to ask for credentials, and a stranger's upload is not held.
class Server final : private Router {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options,
                                                       engine::Engine& engine,
                                                       telemetry::Metrics& metrics);
  explicit Server(engine::Engine& engine);
  ~Server() override;

  int port() const { return port_; }
  int ucx_port() const { return ucx_port_; }

  // Turns health off for good. It may be called on any thread, at any time.
  void FailHealth() { health_.Fail(); }

  // Turns health off and refuses new leases, pools and root sequences. Serves all else while the
  // store is in use, for at most `grace`, and then shuts down. The admitted calls get what is left
  // of `grace`, or a few seconds. Returns whether they ended in time.
  bool Drain(Seconds grace);

  // Turns health off, refuses new calls and blocks until the admitted ones end. Cancels those still
  // running after `grace`, and returns whether there were none.
  bool Shutdown(Seconds grace);

 private:
  std::shared_ptr<SSL_CTX> tls() const override { return authenticator_->tls(); }
  absl::StatusOr<Route> Open(ServerCall& call) override;
  BufferPool& buffers() override { return engine_.buffers(); }
  void OnCancelled() override { engine_.FlushStopped(); }
  void OnUnreachable() override { engine_.store().leases().ReportUnreachable(); }
  absl::StatusOr<Route> OpenAuthenticated(ServerCall& call);

  engine::Engine& engine_;
  int port_ = 0;
  int ucx_port_ = 0;
  std::atomic<engine::Clock::time_point> last_call_;  // Health apart.
  std::atomic<bool> finishing_ = false;
  std::unique_ptr<Authenticator> authenticator_;
  std::unique_ptr<RegionSocket> region_socket_;
  std::unique_ptr<RegionSocket> same_user_socket_;
  Health health_;
  Reflection reflection_;
  std::unique_ptr<Service> service_;
  std::unique_ptr<Channels> channels_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace attnd::rpc
