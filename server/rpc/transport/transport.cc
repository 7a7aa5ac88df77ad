#include "server/rpc/transport/transport.h"

#include <algorithm>
#include <csignal>

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "server/base/errors.h"
#include "server/base/no_throw.h"
#include "server/base/pause.h"

namespace attnd::rpc {
namespace {

// For files, regions and the metrics port.
constexpr rlim_t kMostReservedDescriptors = 256;
constexpr std::chrono::seconds kMostToDeliver(1);

rlimit OpenFiles() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit;
}

// A new descriptor has the lowest free number, so all below it are in use.
bool IsReserved(int descriptor) {
  const rlim_t limit = OpenFiles().rlim_cur;
  return static_cast<rlim_t>(descriptor) >= limit - std::min(limit / 4, kMostReservedDescriptors);
}

}  // namespace

Transport::Transport(Listeners listeners, const TransportOptions& options, Router& router)
    : shared_{options, static_cast<int64_t>(options.stall_limit / Connection::kTick), router,
              loop_},
      listeners_(std::move(listeners)),
      loop_(options.threads) {
  std::signal(SIGPIPE, SIG_IGN);  // OpenSSL writes with no flag against it.
  rlimit limit = OpenFiles();
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  for (const Descriptor& socket : listeners_.sockets) {
    loop_.Watch(socket.get(), [this, listener = socket.get()] { Accept(listener); });
  }
  ticker_ = std::jthread([this](const std::stop_token& closing) {
    while (Pause(closing, Connection::kTick)) Tick();
  });
}

Transport::~Transport() {
  ticker_ = {};
  {
    const std::lock_guard lock(mutex_);
    for (const Descriptor& socket : listeners_.sockets) loop_.Forget(socket.get());
    listeners_.sockets.clear();
  }
  const auto end = std::chrono::steady_clock::now() + kMostToDeliver;
  while (shared_.connections > 0) {
    const bool late = std::chrono::steady_clock::now() > end;
    for (const auto& connection : OpenConnections()) {
      late ? connection->Close() : connection->GoAway(ShuttingDown());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Transport::Accept(int listener) {
  const std::lock_guard lock(mutex_);
  if (listeners_.sockets.empty()) return;
  Descriptor socket(accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (socket.get() < 0) {
    const bool exhausted =
        errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM;
    // The listener stays ready, so the next try is left to Tick.
    if (exhausted && !CloseOldestStranger()) return ReportUnreachable();
  } else if (MakeRoomFor(socket)) {
    engine::NoThrow([&] {
      connections_.emplace_back(std::make_shared<Connection>(shared_, std::move(socket)))->Start();
      return absl::OkStatus();
    }).IgnoreError();
  } else {
    ReportUnreachable();
  }
  loop_.Rearm(listener);
}

bool Transport::MakeRoomFor(Descriptor& socket) {
  if (shared_.connections < shared_.options.max_connections && !IsReserved(socket.get())) {
    return true;
  }
  if (!CloseOldestStranger()) return false;
  Descriptor lower(fcntl(socket.get(), F_DUPFD_CLOEXEC, 0));
  if (lower.get() >= 0) socket = std::move(lower);
  return true;
}

bool Transport::CloseOldestStranger() {
  const auto stranger = std::ranges::find_if(connections_, [](const auto& connection) {
    return !connection->authenticated() && !connection->closed();
  });
  if (stranger == connections_.end()) return false;
  (*stranger)->Close();
  connections_.erase(stranger);
  return true;
}

void Transport::ReportUnreachable() {
  shared_.router.OnUnreachable();
  const auto now = std::chrono::steady_clock::now();
  if (now < next_warning_) return;
  next_warning_ = now + std::chrono::minutes(1);
  spdlog::warn(
      "new connections are refused: {} are open, the memory limit allows {}, and the limit on open "
      "files (ulimit -n) is {}",
      shared_.connections.load(), shared_.options.max_connections, OpenFiles().rlim_cur);
}

std::vector<std::shared_ptr<Connection>> Transport::OpenConnections() {
  const std::lock_guard lock(mutex_);
  std::erase_if(connections_, [](const auto& connection) { return connection->closed(); });
  return {connections_.begin(), connections_.end()};
}

void Transport::Tick() {
  for (const auto& connection : OpenConnections()) connection->Tick();
  const std::lock_guard lock(mutex_);
  for (const Descriptor& socket : listeners_.sockets) loop_.Rearm(socket.get());
}

void Transport::EndStreamsWhenIdle(const absl::Status& status) {
  for (const auto& connection : OpenConnections()) connection->EndStreamsWhenIdle(status);
}

}  // namespace attnd::rpc
