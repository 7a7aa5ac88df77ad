// One gRPC call: its messages, its flow control and its end.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <stop_token>

#include <nghttp2/nghttp2.h>

#include "absl/strings/cord.h"
#include "server/rpc/transport/grpc_headers.h"
#include "server/rpc/transport/handler.h"
#include "server/rpc/transport/stall_timer.h"

namespace attnd::rpc {

class Connection;

// A message's first five bytes give its size, and the stream's window opens for the rest only once
// the handler has admitted it. So a request that is refused or waits costs no more than a window.
// The call outlives its handler. The public methods are thread-safe, and none blocks.
class ServerCall : public std::enable_shared_from_this<ServerCall> {
 public:
  // What a client may send of a message that has not been admitted.
  static constexpr int64_t kInitialWindow = 256 << 10;

  ServerCall(std::shared_ptr<Connection> connection, int32_t id);

  const CallHeaders& headers() const { return reader_.headers(); }
  const std::string& peer() const;
  // The name in the client's certificate, if it has shown one.
  const std::optional<std::string>& certificate() const;
  // Requested when the client cancels or goes away, and when the deadline passes.
  std::stop_token stop_token() const { return stop_.get_token(); }

  // Answers the request. That ends a unary call.
  void Respond(absl::Cord message);
  void Finish(const absl::Status& status);

 private:
  friend class Connection;

  enum class State : uint8_t {
    kPrefix,     // Reading a message's size.
    kWaiting,    // For the handler to admit it.
    kReceiving,  // Its bytes.
    kRunning,    // Until the handler has returned and its answer has left.
    kOver,       // No more requests are read.
  };

  // For the connection, which is locked. So is it for all below but Run and Conclude.
  void Open();
  // Where the rest of the request goes. Receive does not copy what has been read straight into it.
  std::span<char> Room() const;
  void Receive(absl::string_view data);
  void ClientHasFinished();
  // The stream is gone, whether it ended well or not.
  void Closed();
  void Tick(std::chrono::steady_clock::time_point now);
  // Ends a stream with `status`: now if it is idle, or else after its current request.
  void EndWhenIdle(const absl::Status& status);
  void End(const absl::Status& status);
  // Gives up the next bytes of the response.
  absl::Cord TakeOutput(size_t bytes);
  void OutputFlushed();

  bool reading() const { return state_ == State::kPrefix || state_ == State::kReceiving; }
  // Returns the part of `data` that cannot be read yet.
  absl::string_view Consume(absl::string_view data);
  void Announce();
  void BeginReceiving();
  void Dispatch();
  void Run();
  void ReleaseHold();
  void Conclude();
  // Goes on with the backlog.
  void Advance();
  void AddToBacklog(absl::string_view data);
  // Returns whether the backlogs are still within their limit.
  bool CountBacklog(int64_t bytes);
  void DropBacklog();
  void OpenWindow();
  void SubmitHeaders(const HeaderFields& fields, uint8_t flags) const;
  void SubmitTrailers();
  void RetireHandler();

  const std::shared_ptr<Connection> connection_;
  const int32_t id_;
  HeaderReader reader_;
  std::unique_ptr<Handler> handler_;
  CallKind kind_ = CallKind::kUnary;
  std::stop_source stop_;
  State state_ = State::kOver;
  StallTimer stall_;

  std::array<char, 5> prefix_{};
  size_t prefix_bytes_ = 0;
  RequestBytes request_;
  int64_t received_ = 0;  // Of the request.
  absl::Cord backlog_;    // What has arrived and cannot be read yet.
  std::atomic<int64_t>* callers_backlog_ = nullptr;
  int64_t lookahead_ = kInitialWindow;
  absl::Status refusal_;  // For a call that waits past `wait_until_`.
  std::chrono::steady_clock::time_point wait_until_;
  bool client_finished_ = false;

  // A request is concluded when both OnRequest has returned and its answer has left.
  int holds_ = 0;
  bool answered_ = false;
  std::shared_ptr<ServerCall> while_running_;  // Itself.

  absl::Cord output_;  // Messages that HTTP/2 has not taken yet.
  bool sending_ = false;
  bool headers_sent_ = false;
  absl::Status when_idle_;
  std::optional<absl::Status> status_;  // Once the call has ended.
  bool closed_ = false;
};

}  // namespace attnd::rpc
