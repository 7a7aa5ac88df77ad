#include "server/rpc/server.h"

#include <algorithm>
#include <thread>

#include <spdlog/spdlog.h>

#include "absl/random/random.h"
#include "kernels/base/status_macros.h"
#include "server/rpc/channels/channels.h"
#include "server/rpc/service.h"
#include "server/rpc/transport/server_call.h"
#include "server/rpc/transport/transport.h"

namespace attnd::rpc {
namespace {

// What admitted calls get when the state has taken the whole grace period.
constexpr Seconds kLeastToFinish(3);
// A balancer needs a moment to act on failed health. It has, once no call has come for kQuiet.
constexpr Seconds kQuiet(0.1);
constexpr Seconds kMostToMove(1);

// Returns whether `done` came to hold within `limit`.
bool Await(Seconds limit, const std::function<bool()>& done) {
  const auto start = engine::Clock::now();
  while (!done()) {
    if (engine::Clock::now() - start >= limit) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

// Each device may keep one thread busy with a short call.
int TransportThreads(const engine::Engine& engine) {
  return static_cast<int>(std::clamp(std::thread::hardware_concurrency(), 3U, 16U) +
                          engine.workers().size());
}

}  // namespace

Server::Server(engine::Engine& engine) : engine_(engine) {}
Server::~Server() = default;

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options,
                                                      engine::Engine& engine,
                                                      telemetry::Metrics& metrics) {
  auto server = std::make_unique<Server>(engine);
  ATTND_ASSIGN(server->authenticator_, Authenticator::Start(options.auth, engine.store()));
  if (!options.region_socket.empty()) {
    ATTND_ASSIGN(server->region_socket_,
                 RegionSocket::AtPath(options.region_socket, engine, *server->authenticator_));
  }
  if (options.same_user_regions) {
    auto socket = RegionSocket::ForSameUser(engine, *server->authenticator_);
    if (socket.ok()) {
      server->same_user_socket_ = *std::move(socket);
    } else {
      spdlog::warn("memory is not shared with the server's own user, as {}",
                   std::string(socket.status().message()));
    }
  }
  std::unique_ptr<dataplane::UcxListener> ucx;
  if (!options.ucx_host.empty()) {
    auto listening = dataplane::ListenForUcx(options.ucx_host, options.ucx_port);
    if (!listening.ok()) return Unmet("--ucx-listen: ", listening.status().message());
    ucx = *std::move(listening);
    server->ucx_port_ = ucx->port();
  }
  const std::chrono::microseconds poll(options.poll_us);
  server->channels_ =
      std::make_unique<Channels>(std::move(ucx), poll, options.stall_limit, metrics);
  const bool everywhere = options.ucx_host == "0.0.0.0" || options.ucx_host == "::";
  const Services services{
      .engine = engine,
      .authenticator = *server->authenticator_,
      // 53 bits, so that every JSON reader keeps it whole.
      .epoch = absl::Uniform<uint64_t>(absl::BitGen(), 1U, uint64_t{1} << 53),
      .region_socket = server->region_socket_ ? server->region_socket_->name() : "",
      .same_user_socket = server->same_user_socket_ ? server->same_user_socket_->name() : "",
      .gpu_regions = options.gpu_regions,
      .limits = options.limits,
      .ucx_host = everywhere ? "" : options.ucx_host,
      .ucx_port = server->ucx_port_,
      .channels = server->channels_.get()};
  // The next layer's step follows soon.
  server->service_ =
      std::make_unique<Service>(services, metrics, [poll] { EventLoop::KeepPolling(poll); });
  ATTND_ASSIGN(Listeners listeners, Listen(options.address));
  server->port_ = listeners.port;
  Router& router = *server;
  server->transport_ = std::make_unique<Transport>(
      std::move(listeners),
      TransportOptions{.threads = TransportThreads(engine),
                       .max_connections = engine.memory().connections,
                       .max_backlog_bytes = engine.memory().backlog_bytes,
                       .stall_limit = options.stall_limit},
      router);
  return server;
}

absl::StatusOr<Route> Server::Open(ServerCall& call) {
  if (std::optional<Route> route = health_.Open(call)) return *std::move(route);
  absl::StatusOr<Route> route = OpenAuthenticated(call);
  // Only the service's own names reach the metrics and the log: a path is anybody's text.
  if (const auto* endpoint = route.ok() ? nullptr : service_->Find(call.headers().path)) {
    endpoint->series.Record({.code = route.status().code()});
    spdlog::debug("{} from {} was refused: {}", endpoint->method.name, call.peer(),
                  route.status().ToString());
  }
  return route;
}

absl::StatusOr<Route> Server::OpenAuthenticated(ServerCall& call) {
  ATTND_ASSIGN(store::Identity* const caller,
               authenticator_->Identify({call.certificate(), call.headers().authorization}));
  last_call_ = engine::Clock::now();
  if (const Service::Endpoint* const endpoint = service_->Find(call.headers().path)) {
    if (finishing_ && endpoint->method.queued) return ShuttingDown();
    return service_->Open(*endpoint, call, *caller);
  }
  if (Reflection::Serves(call.headers().path)) return reflection_.Open(call);
  return absl::UnimplementedError("release " ATTND_VERSION " has no such method");
}

bool Server::Drain(Seconds grace) {
  const auto end = engine::Clock::now() + grace;
  const auto left = [end] { return Seconds(end - engine::Clock::now()); };
  store::Store& store = engine_.store();
  FailHealth();
  store.BeginDraining();
  if (store.InUse()) {
    spdlog::info("draining: serving the state that clients hold, for at most {} s", grace.count());
  }
  if (!Await(grace, [&] { return !store.InUse(); })) {
    spdlog::warn("state that outlasted --shutdown-grace-seconds is lost");
  }
  Await(std::min(left(), kMostToMove),
        [this] { return engine::Clock::now() - last_call_.load() >= kQuiet; });
  spdlog::info("finishing admitted calls");
  return Shutdown(std::max(left(), std::min(grace, kLeastToFinish)));
}

bool Server::Shutdown(Seconds grace) {
  if (finishing_.exchange(true)) return true;
  FailHealth();
  region_socket_.reset();
  same_user_socket_.reset();
  transport_->EndStreamsWhenIdle(ShuttingDown());
  const bool drained = engine_.admission().Drain(grace);
  transport_.reset();
  return drained;
}

}  // namespace attnd::rpc
