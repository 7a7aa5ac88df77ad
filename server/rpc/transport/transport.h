// Serves gRPC over HTTP/2 on one address.
//
// gRPC's own C++ server reads a message whole before anything can see its size, and cannot hold one
// sender back, so with it no limit could bound the memory that requests take. This one leaves
// HTTP/2 to nghttp2 and TLS to OpenSSL, and keeps the choice of when a request may arrive.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "server/rpc/transport/connection.h"
#include "server/rpc/transport/listener.h"

namespace attnd::rpc {

// All methods are thread-safe.
class Transport {
 public:
  // `router` must outlive it.
  Transport(Listeners listeners, const TransportOptions& options, Router& router);
  // Ends all calls with UNAVAILABLE, and blocks until their handlers are gone.
  ~Transport();

  // Ends each stream with `status`: now if it is idle, or else after its current request.
  void EndStreamsWhenIdle(const absl::Status& status);

 private:
  void Accept(int listener);
  // Returns whether there is room for it, which may be made by closing a stranger's.
  bool MakeRoomFor(Descriptor& socket);
  bool CloseOldestStranger();
  void ReportUnreachable();
  std::vector<std::shared_ptr<Connection>> OpenConnections();
  void Tick();

  Connection::Shared shared_;

  std::mutex mutex_;  // Never taken under a connection's.
  Listeners listeners_;
  std::list<std::shared_ptr<Connection>> connections_;  // Oldest first. Some may be closed.
  std::chrono::steady_clock::time_point next_warning_;

  EventLoop loop_;
  std::jthread ticker_;
};

}  // namespace attnd::rpc
