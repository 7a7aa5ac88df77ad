// One client's HTTP/2 session, and the calls on it.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include <nghttp2/nghttp2.h>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "server/rpc/transport/event_loop.h"
#include "server/rpc/transport/frame_filter.h"
#include "server/rpc/transport/server_call.h"
#include "server/rpc/transport/socket.h"

namespace attnd::rpc {

struct TransportOptions {
  int threads = 4;
  int64_t max_connections = 1 << 14;
  // What all calls together may hold of requests that wait for room or are sent ahead.
  int64_t max_backlog_bytes = 64 << 20;
  // How long a request or a response that is on its way may stand still.
  std::chrono::duration<double> stall_limit{20};
};

// One mutex guards the session and its calls. Handlers run outside it.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  static constexpr std::chrono::milliseconds kTick{100};
  static constexpr bool kLastInTask = true;

  // What a server's connections have in common.
  struct Shared {
    const TransportOptions options;
    const int64_t stall_ticks;
    Router& router;
    EventLoop& loop;
    std::atomic<int64_t> connections = 0;  // Until their last handler is gone.
    std::atomic<int64_t> calls = 0;
    std::atomic<int64_t> backlog_bytes = 0;
  };

  Connection(Shared& shared, Descriptor socket);
  ~Connection();

  // These are thread-safe.
  void Start();
  bool closed() const { return closed_; }
  bool authenticated() const { return authenticated_; }
  // For every kTick: applies deadlines and time limits.
  void Tick();
  void EndStreamsWhenIdle(const absl::Status& status);
  // Ends all calls with `status`, and closes once the client has what was sent.
  void GoAway(const absl::Status& status);
  void Close();

  // Runs `change` with the connection locked. Then it sends what it can, unlocks, and posts the
  // tasks that were deferred. With kLastInTask, this thread runs one of them.
  void Locked(absl::FunctionRef<void()> change, bool last_in_task = false);

  // These are for calls, with the connection locked.
  Shared& shared() const { return shared_; }
  nghttp2_session* session() const { return session_.get(); }
  const std::string& peer() const { return peer_; }
  const std::optional<std::string>& certificate() const { return certificate_; }
  void MarkAuthenticated() { authenticated_ = true; }
  void Defer(EventLoop::Task task) { deferred_.push_back(std::move(task)); }
  // The call has output, which the session is to take as windows allow.
  void SubmitData(ServerCall& call) const;

 private:
  struct Callbacks;

  // Where the next bytes belong, if they are much of a request, or else nothing.
  std::span<char> RoomInRequest() const;
  absl::Status Read();
  absl::Status Write();
  void Drop(const absl::Status& cause);
  void ReportFlushed();
  ServerCall* Find(int32_t id) const;
  void Remove(int32_t id);

  Shared& shared_;
  const std::string peer_;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> authenticated_ = false;

  std::mutex mutex_;
  std::unique_ptr<Socket> socket_;  // Until it is closed.
  bool established_ = false;
  std::optional<std::string> certificate_;  // Fixed once it is established.
  FrameFilter filter_;
  bool read_in_place_ = false;  // The last read went straight into a request.
  std::unique_ptr<nghttp2_session, decltype(&nghttp2_session_del)> session_;
  absl::flat_hash_map<int32_t, std::shared_ptr<ServerCall>> calls_;
  absl::InlinedVector<EventLoop::Task, 2> deferred_;
  bool armed_ = true;
  bool armed_to_write_ = false;
  bool going_away_ = false;

  absl::Cord output_;  // Frames that the socket has not taken yet. Tensors are not copied into it.
  std::vector<std::shared_ptr<ServerCall>> flushing_;  // The calls whose answers may lie in it.
  StallTimer stall_;
};

}  // namespace attnd::rpc
