#include "server/rpc/transport/server_call.h"

#include <algorithm>
#include <cstring>

#include <arpa/inet.h>
#include <spdlog/spdlog.h>

#include "server/base/errors.h"
#include "server/rpc/transport/connection.h"

namespace attnd::rpc {
namespace {

// A stream's window grows to its last request, so that a step like it takes no round trip more.
constexpr int64_t kMostLookahead = 1 << 20;
// It covers a millisecond at 400 Gb/s.
constexpr int64_t kMostWindow = 64 << 20;
constexpr int64_t kPadding = 256;  // The most that a frame may have, which the window counts too.
constexpr std::chrono::milliseconds kMostWait(500);

}  // namespace

ServerCall::ServerCall(std::shared_ptr<Connection> connection, int32_t id)
    : connection_(std::move(connection)), id_(id) {}

const std::string& ServerCall::peer() const { return connection_->peer(); }

const std::optional<std::string>& ServerCall::certificate() const {
  return connection_->certificate();
}

void ServerCall::Open() {
  if (!reader_.is_grpc()) return End(Invalid("the content-type must be application/grpc"));
  absl::StatusOr<Route> route = connection_->shared().router.Open(*this);
  if (route.ok() && route->authenticated) {
    connection_->MarkAuthenticated();
  } else {
    // Strangers choose how long these are.
    std::exchange(reader_.headers(), {.deadline = headers().deadline});
  }
  if (!route.ok()) return End(route.status());
  handler_ = std::move(route->handler);
  kind_ = route->kind;
  callers_backlog_ = route->callers_backlog;
  state_ = State::kPrefix;
}

void ServerCall::Receive(absl::string_view data) {
  stall_.Moved(std::ssize(data));
  AddToBacklog(Consume(data));
}

std::span<char> ServerCall::Room() const {
  if (state_ != State::kReceiving) return {};
  return std::span(request_.data.get() + received_, request_.size - received_);
}

absl::string_view ServerCall::Consume(absl::string_view data) {
  while (reading()) {
    if (state_ == State::kPrefix) {
      const size_t taken = data.copy(&prefix_[prefix_bytes_], prefix_.size() - prefix_bytes_);
      data.remove_prefix(taken);
      prefix_bytes_ += taken;
      if (prefix_bytes_ < prefix_.size()) break;
      Announce();
    } else {
      const std::span<char> room = Room();
      const size_t taken = std::min(data.size(), room.size());
      if (data.data() != room.data()) data.copy(room.data(), taken);
      data.remove_prefix(taken);
      received_ += static_cast<int64_t>(taken);
      if (received_ < request_.size) break;
      Dispatch();
    }
  }
  return data;
}

void ServerCall::Announce() {
  uint32_t size = 0;
  std::memcpy(&size, &prefix_[1], sizeof(size));
  request_.size = ntohl(size);
  prefix_bytes_ = 0;
  received_ = 0;
  state_ = State::kWaiting;
  // Tensors do not compress, and a small message could inflate to any size.
  if (prefix_[0] != 0) return End(absl::UnimplementedError("the request must not be compressed"));

  // A request that fits its window is on its way whole, so waiting would save no bytes.
  const auto now = std::chrono::steady_clock::now();
  const auto patience =
      std::min<std::chrono::nanoseconds>(kMostWait, (headers().deadline - now) / 2);
  std::function<void()> resume;
  if (request_.size > kInitialWindow && patience > 2 * Connection::kTick) {
    resume = [weak = weak_from_this()] {
      const std::shared_ptr<ServerCall> call = weak.lock();
      if (call == nullptr) return;
      call->connection_->Locked([&] {
        if (call->state_ != State::kWaiting) return;
        call->BeginReceiving();
        call->Advance();
      });
    };
  }
  Handler::Verdict verdict = handler_->Admit(request_.size, std::move(resume));
  if (verdict.waits) {
    refusal_ = std::move(verdict.refusal);
    wait_until_ = now + patience;
  } else if (verdict.refusal.ok()) {
    BeginReceiving();
  } else {
    End(verdict.refusal);
  }
}

void ServerCall::BeginReceiving() {
  state_ = State::kReceiving;
  stall_.Reset();
  request_.data = connection_->shared().router.buffers().Take(request_.size);
  if (request_.data == nullptr) End(Exhausted("the server is out of memory"));
}

void ServerCall::Dispatch() {
  lookahead_ = std::clamp(request_.size + request_.size / 8, kInitialWindow, kMostLookahead);
  state_ = State::kRunning;
  holds_ = 2;
  answered_ = false;
  while_running_ = shared_from_this();
  connection_->Defer([self = while_running_] { self->Run(); });
}

void ServerCall::Run() {
  handler_->OnRequest(std::move(request_));
  connection_->Locked([this] { ReleaseHold(); }, Connection::kLastInTask);
}

void ServerCall::ReleaseHold() {
  if (--holds_ == 0) connection_->Defer([self = std::move(while_running_)] { self->Conclude(); });
}

void ServerCall::Conclude() {
  handler_->OnAnswered();
  connection_->Locked(
      [this] {
        state_ = kind_ == CallKind::kStream && !status_ ? State::kPrefix : State::kOver;
        if (status_) return RetireHandler();
        when_idle_.ok() ? Advance() : End(when_idle_);
      },
      Connection::kLastInTask);
}

void ServerCall::Advance() {
  absl::Cord unread = backlog_;
  DropBacklog();
  while (reading() && !unread.empty()) {
    const absl::string_view chunk = *unread.chunk_begin();
    unread.RemovePrefix(chunk.size() - Consume(chunk).size());
  }
  if (status_) return;
  CountBacklog(std::ssize(unread));
  backlog_ = std::move(unread);
  if (!reading()) return;
  if (!client_finished_) return OpenWindow();
  const bool between_requests = state_ == State::kPrefix && prefix_bytes_ == 0;
  End(between_requests && kind_ == CallKind::kStream
          ? absl::OkStatus()
          : Invalid("the call ended before its request"));
}

void ServerCall::ClientHasFinished() {
  client_finished_ = true;
  if (reading()) Advance();
}

void ServerCall::AddToBacklog(absl::string_view data) {
  const bool wanted = state_ == State::kWaiting ||
                      (state_ == State::kRunning && kind_ == CallKind::kStream && when_idle_.ok());
  if (data.empty() || !wanted || status_) return;
  backlog_.Append(data);
  if (CountBacklog(std::ssize(data))) return;
  if (state_ == State::kWaiting) return End(refusal_);
  EndWhenIdle(Busy("the server has no room for requests that are sent ahead: try again later"));
}

bool ServerCall::CountBacklog(int64_t bytes) {
  Connection::Shared& shared = connection_->shared();
  const int64_t most = shared.options.max_backlog_bytes;
  const bool fair = callers_backlog_ == nullptr || (*callers_backlog_ += bytes) <= most / 4 * 3;
  return (shared.backlog_bytes += bytes) <= most && fair;
}

void ServerCall::DropBacklog() {
  if (backlog_.empty()) return;
  CountBacklog(-std::ssize(backlog_));
  backlog_.Clear();
}

void ServerCall::OpenWindow() {
  nghttp2_session* const session = connection_->session();
  if (closed_ || client_finished_) return;
  const int64_t window = nghttp2_session_get_stream_local_window_size(session, id_);
  const int64_t rest =
      state_ == State::kReceiving ? std::min(request_.size - received_ + kPadding, kMostWindow) : 0;
  const int64_t ahead = kind_ == CallKind::kStream ? lookahead_ - std::ssize(backlog_) : 0;
  // Each update is a packet that wakes the client, unless it goes with a response.
  const int64_t least = state_ == State::kRunning ? ahead - kInitialWindow / 16
                        : rest > 0                ? std::min(rest, kMostWindow / 2)
                                                  : ahead / 2;
  if (window >= least) return;
  nghttp2_submit_window_update(session, NGHTTP2_FLAG_NONE, id_,
                               static_cast<int32_t>(rest + ahead - window));
}

void ServerCall::Respond(absl::Cord message) {
  const std::shared_ptr<ServerCall> self = shared_from_this();
  connection_->Locked([&] {
    const bool answers = state_ == State::kRunning && !std::exchange(answered_, true);
    if (status_) {
      if (answers) ReleaseHold();
      return;
    }
    sending_ |= answers;
    stall_.Reset();
    if (!std::exchange(headers_sent_, true)) SubmitHeaders(ResponseHeaders(true), 0);
    if (output_.empty()) connection_->SubmitData(*this);
    std::array<char, 5> prefix{};
    const uint32_t size = htonl(message.size());
    std::memcpy(&prefix[1], &size, sizeof(size));
    output_.Append(absl::string_view(prefix.data(), prefix.size()));
    output_.Append(std::move(message));
    if (kind_ == CallKind::kUnary) End(absl::OkStatus());
    if (kind_ == CallKind::kStream) OpenWindow();
  });
}

absl::Cord ServerCall::TakeOutput(size_t bytes) {
  absl::Cord taken = output_.Subcord(0, bytes);
  output_.RemovePrefix(bytes);
  stall_.Moved(static_cast<int64_t>(bytes));
  if (output_.empty() && status_) SubmitTrailers();
  return taken;
}

void ServerCall::OutputFlushed() {
  if (output_.empty() && std::exchange(sending_, false)) ReleaseHold();
}

void ServerCall::Finish(const absl::Status& status) {
  const std::shared_ptr<ServerCall> self = shared_from_this();
  connection_->Locked([&] {
    if (state_ == State::kRunning && !std::exchange(answered_, true)) ReleaseHold();
    End(status);
  });
}

void ServerCall::EndWhenIdle(const absl::Status& status) {
  if (kind_ != CallKind::kStream) return;
  if (state_ == State::kPrefix || state_ == State::kWaiting) return End(status);
  when_idle_ = status;
  DropBacklog();
}

void ServerCall::End(const absl::Status& status) {
  if (status_) return;
  status_ = status;
  if (state_ == State::kWaiting || state_ == State::kReceiving ||
      (state_ == State::kPrefix && kind_ == CallKind::kUnary)) {
    handler_->OnLost(status, received_ + std::ssize(backlog_));
    request_ = {};
  }
  DropBacklog();
  if (state_ != State::kRunning) {
    state_ = State::kOver;
    RetireHandler();
  } else if (!answered_) {
    connection_->Defer([self = shared_from_this()] {
      self->stop_.request_stop();
      self->connection_->shared().router.OnCancelled();
    });
  }
  if (output_.empty()) SubmitTrailers();
}

void ServerCall::Closed() {
  closed_ = true;
  End(absl::CancelledError("the client has cancelled the call"));
  output_.Clear();
}

void ServerCall::Tick(std::chrono::steady_clock::time_point now) {
  const bool late = now > headers().deadline;
  const bool moving = state_ == State::kReceiving || !output_.empty() ||
                      (state_ == State::kPrefix && kind_ != CallKind::kStream);
  const bool stalled = moving && stall_.Tick(connection_->shared().stall_ticks);
  if (stalled) spdlog::warn("a call from {} is ended, as it has stalled (--stall-seconds)", peer());
  if (!output_.empty() && (late || stalled)) {
    // Trailers cannot follow half a message. Clients take the second code for UNAVAILABLE.
    nghttp2_submit_rst_stream(connection_->session(), NGHTTP2_FLAG_NONE, id_,
                              late ? NGHTTP2_CANCEL : NGHTTP2_REFUSED_STREAM);
    stall_.Reset();
  } else if (late) {
    End(absl::DeadlineExceededError("the call's deadline has passed"));
  } else if (stalled) {
    End(absl::UnavailableError("the request stopped arriving, for longer than --stall-seconds"));
  } else if (state_ == State::kWaiting && now > wait_until_) {
    End(refusal_);
  }
}

void ServerCall::SubmitHeaders(const HeaderFields& fields, uint8_t flags) const {
  const auto bytes = [](const std::string& text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  std::vector<nghttp2_nv> pairs;
  pairs.reserve(fields.size());
  for (const auto& [name, value] : fields) {
    pairs.push_back({bytes(name), bytes(value), name.size(), value.size(), NGHTTP2_NV_FLAG_NONE});
  }
  nghttp2_submit_headers(connection_->session(), flags, id_, nullptr, pairs.data(), pairs.size(),
                         nullptr);
}

void ServerCall::SubmitTrailers() {
  if (closed_) return;
  HeaderFields fields = headers_sent_ ? HeaderFields() : ResponseHeaders(reader_.is_grpc());
  std::ranges::move(Trailers(status_.value_or(absl::OkStatus())), std::back_inserter(fields));
  SubmitHeaders(fields, NGHTTP2_FLAG_END_STREAM);
}

void ServerCall::RetireHandler() {
  if (handler_ == nullptr) return;
  connection_->Defer([self = shared_from_this(), handler = handler_.release()] { delete handler; });
}

}  // namespace attnd::rpc
