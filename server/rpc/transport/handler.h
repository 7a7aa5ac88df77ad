// What the transport asks of the services that it carries.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <openssl/types.h>

#include "absl/status/statusor.h"
#include "server/base/buffer_pool.h"

namespace attnd::rpc {

class ServerCall;

// The bytes of one request message.
struct RequestBytes {
  BufferPool::Loan data;
  int64_t size = 0;
};

struct CallHeaders {
  std::string path;
  // A header that is there twice counts as missing, as a proxy might have read the other.
  std::optional<std::string> authorization;
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
};

enum class CallKind : uint8_t {
  kUnary,   // One request and one response.
  kStream,  // Each request is answered before the next is read.
  kWatch,   // One request, and any number of responses.
};

// Serves one call. Its methods are called one at a time, on the transport's threads, and so is its
// destructor. Those marked "locked" run with the connection locked: they must not block, and must
// not use the ServerCall but to read it.
class Handler {
 public:
  struct Verdict {
    absl::Status refusal;
    // The handler will call `resume` if it finds room. The refusal applies if that takes too long.
    bool waits = false;
  };

  virtual ~Handler() = default;

  // Locked. A request of `bytes` is announced, and the client cannot send more of it than its
  // window until it is admitted. `resume` is empty if the call may not wait.
  virtual Verdict Admit(int64_t bytes, std::function<void()> resume) = 0;
  // Locked. The call has ended without a request that was due, after `received` bytes of it.
  virtual void OnLost(const absl::Status& /*cause*/, int64_t /*received*/) {}
  // Must lead to ServerCall::Respond or Finish, now or later. It may block for as long as a short
  // call takes.
  virtual void OnRequest(RequestBytes request) = 0;
  // OnRequest has returned, and its answer has been sent or dropped.
  virtual void OnAnswered() {}
};

struct Route {
  std::unique_ptr<Handler> handler;
  CallKind kind = CallKind::kUnary;
  bool authenticated = true;  // False for a method that anyone may call.
  // Counts the bytes that the caller has sent ahead or has waiting, if it must leave room to
  // others.
  std::atomic<int64_t>* callers_backlog = nullptr;
};

// All methods are thread-safe.
class Router {
 public:
  virtual ~Router() = default;

  // For a new connection. Null without TLS.
  virtual std::shared_ptr<SSL_CTX> tls() const = 0;
  // Locked. The call's headers have arrived, and nothing of its request has been kept.
  virtual absl::StatusOr<Route> Open(ServerCall& call) = 0;
  // Where requests are received.
  virtual BufferPool& buffers() = 0;
  // A stop has been requested of a call that is running.
  virtual void OnCancelled() = 0;
  // A client has been turned away for want of connections.
  virtual void OnUnreachable() = 0;
};

}  // namespace attnd::rpc
