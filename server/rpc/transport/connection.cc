#include "server/rpc/transport/connection.h"

#include <array>
#include <limits>

#include <spdlog/spdlog.h>

#include "kernels/base/status_macros.h"
#include "server/base/no_throw.h"
#include "server/rpc/transport/listener.h"

namespace attnd::rpc {
namespace {

// A thread moves this much and then lets go of the connection.
constexpr size_t kTurnBytes = 1 << 20;
// It stays in the core's L2 between the socket and the message.
constexpr size_t kReadBytes = 256 << 10;
// Less of a frame is not worth a system call of its own.
constexpr size_t kLeastInPlaceBytes = 32 << 10;
// nghttp2 reserves a frame's size for each connection, though data never passes through it.
constexpr size_t kSentFrameBytes = 128 << 10;
// A connection may always have this many calls. More need the server's total to be below as many
// for each connection that it allows.
constexpr int64_t kCallsPerConnection = 32;
constexpr int64_t kCallsPerStranger = 16;
// Beside those of its open calls. More mean that a client sends calls and reads no answer.
constexpr size_t kMostUnsentFrames = 4096;

absl::string_view ViewOf(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

absl::Status Http2Error(int64_t code) {
  return absl::CancelledError(std::string("HTTP/2: ") + nghttp2_strerror(static_cast<int>(code)));
}

}  // namespace

// nghttp2 calls these from Read and Write.
struct Connection::Callbacks {
  static Connection& Of(void* user) { return *static_cast<Connection*>(user); }

  static int BeginHeaders(nghttp2_session* session, const nghttp2_frame* frame, void* user) {
    if (frame->headers.cat != NGHTTP2_HCAT_REQUEST) return 0;
    Connection& self = Of(user);
    const int32_t id = frame->hd.stream_id;
    const int64_t open = std::ssize(self.calls_);
    const bool crowded =
        self.shared_.calls >= kCallsPerConnection * self.shared_.options.max_connections;
    if (self.authenticated_ ? crowded && open >= kCallsPerConnection : open >= kCallsPerStranger) {
      nghttp2_submit_rst_stream(session, NGHTTP2_FLAG_NONE, id, NGHTTP2_REFUSED_STREAM);
      return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    }
    self.calls_[id] = std::make_shared<ServerCall>(self.shared_from_this(), id);
    ++self.shared_.calls;
    return 0;
  }

  static int Header(nghttp2_session* /*session*/, const nghttp2_frame* frame, const uint8_t* name,
                    size_t name_size, const uint8_t* value, size_t value_size, uint8_t /*flags*/,
                    void* user) {
    ServerCall* const call = Of(user).Find(frame->hd.stream_id);
    if (call != nullptr && frame->headers.cat == NGHTTP2_HCAT_REQUEST) {
      call->reader_.Add(ViewOf(name, name_size), ViewOf(value, value_size));
    }
    return 0;
  }

  static int FrameReceived(nghttp2_session* /*session*/, const nghttp2_frame* frame, void* user) {
    const bool headers = frame->hd.type == NGHTTP2_HEADERS;
    ServerCall* const call = Of(user).Find(frame->hd.stream_id);
    if (call == nullptr || (!headers && frame->hd.type != NGHTTP2_DATA)) return 0;
    if (headers && frame->headers.cat == NGHTTP2_HCAT_REQUEST) call->Open();
    if ((frame->hd.flags & NGHTTP2_FLAG_END_STREAM) != 0) call->ClientHasFinished();
    if (!headers && call->reading()) call->OpenWindow();
    return 0;
  }

  static int Data(nghttp2_session* session, uint8_t /*flags*/, int32_t id, const uint8_t* data,
                  size_t size, void* user) {
    // Only streams' windows hold a client back, so a call that waits delays no other.
    nghttp2_session_consume_connection(session, size);
    if (ServerCall* const call = Of(user).Find(id)) call->Receive(ViewOf(data, size));
    return 0;
  }

  static int FrameSent(nghttp2_session* session, const nghttp2_frame* frame, void* /*user*/) {
    const int32_t id = frame->hd.stream_id;
    // After the trailers, this tells a client that is still sending to stop.
    if (frame->hd.type == NGHTTP2_HEADERS && (frame->hd.flags & NGHTTP2_FLAG_END_STREAM) != 0 &&
        nghttp2_session_get_stream_remote_close(session, id) == 0) {
      nghttp2_submit_rst_stream(session, NGHTTP2_FLAG_NONE, id, NGHTTP2_NO_ERROR);
    }
    return 0;
  }

  static int StreamClosed(nghttp2_session* /*session*/, int32_t id, uint32_t /*code*/, void* user) {
    Of(user).Remove(id);
    return 0;
  }

  static ssize_t Send(nghttp2_session* /*session*/, const uint8_t* data, size_t size, int /*flags*/,
                      void* user) {
    Of(user).output_.Append(ViewOf(data, size));
    return static_cast<ssize_t>(size);
  }

  // nghttp2 cuts it to the windows and to the client's largest frame.
  static ssize_t FrameSize(nghttp2_session* /*session*/, uint8_t /*type*/, int32_t id,
                           int32_t /*connection_window*/, int32_t /*stream_window*/,
                           uint32_t /*most*/, void* user) {
    return static_cast<ssize_t>(std::min(Of(user).Find(id)->output_.size(), kSentFrameBytes));
  }

  static ssize_t NextFrame(nghttp2_session* /*session*/, int32_t id, uint8_t* /*buffer*/,
                           size_t most, uint32_t* flags, nghttp2_data_source* /*source*/,
                           void* user) {
    const size_t left = Of(user).Find(id)->output_.size();
    *flags |= NGHTTP2_DATA_FLAG_NO_COPY | (left <= most ? NGHTTP2_DATA_FLAG_EOF : 0);
    return static_cast<ssize_t>(std::min(left, most));
  }

  static int SendFrame(nghttp2_session* /*session*/, nghttp2_frame* frame, const uint8_t* header,
                       size_t size, nghttp2_data_source* /*source*/, void* user) {
    Connection& self = Of(user);
    const std::shared_ptr<ServerCall>& call = self.calls_.at(frame->hd.stream_id);
    self.output_.Append(ViewOf(header, FrameFilter::kHeaderBytes));
    self.output_.Append(call->TakeOutput(size));
    if (call->output_.empty()) self.flushing_.push_back(call);
    return self.output_.size() < kTurnBytes ? 0 : NGHTTP2_ERR_PAUSE;
  }

  static nghttp2_session* NewSession(Connection& connection) {
    nghttp2_session_callbacks* callbacks = nullptr;
    nghttp2_option* option = nullptr;
    nghttp2_session* session = nullptr;
    if (nghttp2_session_callbacks_new(&callbacks) == 0 && nghttp2_option_new(&option) == 0) {
      nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, BeginHeaders);
      nghttp2_session_callbacks_set_on_header_callback(callbacks, Header);
      nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, FrameReceived);
      nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, Data);
      nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, FrameSent);
      nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, StreamClosed);
      nghttp2_session_callbacks_set_send_callback(callbacks, Send);
      nghttp2_session_callbacks_set_data_source_read_length_callback(callbacks, FrameSize);
      nghttp2_session_callbacks_set_send_data_callback(callbacks, SendFrame);
      nghttp2_option_set_no_auto_window_update(option, 1);
      nghttp2_option_set_no_closed_streams(option, 1);
      // A serving stack may cancel thousands of calls at once, and admission bounds their work.
      nghttp2_option_set_stream_reset_rate_limit(option, 1 << 16, 1 << 16);
      nghttp2_session_server_new2(&session, callbacks, &connection, option);
    }
    nghttp2_option_del(option);
    nghttp2_session_callbacks_del(callbacks);
    if (session == nullptr) throw std::bad_alloc();
    return session;
  }
};

Connection::Connection(Shared& shared, Descriptor socket)
    : shared_(shared),
      peer_(PeerOf(socket.get())),
      socket_(std::make_unique<Socket>(std::move(socket), shared.router.tls().get())),
      session_(Callbacks::NewSession(*this), nghttp2_session_del) {
  const std::array<nghttp2_settings_entry, 2> settings = {
      {{NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, ServerCall::kInitialWindow},
       {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, kTurnBytes}}};
  nghttp2_submit_settings(session(), NGHTTP2_FLAG_NONE, settings.data(), settings.size());
  nghttp2_session_set_local_window_size(session(), NGHTTP2_FLAG_NONE, 0, 1 << 30);
  ++shared_.connections;
}

Connection::~Connection() {
  session_.reset();
  --shared_.connections;
}

void Connection::Start() {
  Locked([this] {
    established_ = socket_->established();
    shared_.loop.Watch(socket_->descriptor(), [self = shared_from_this()] {
      self->Locked(
          [&] {
            self->armed_ = false;
            if (self->closed_) return;
            const absl::Status read = engine::NoThrow([&] { return self->Read(); });
            if (!read.ok()) self->Drop(read);
          },
          kLastInTask);
    });
  });
}

void Connection::Locked(absl::FunctionRef<void()> change, bool last_in_task) {
  std::unique_lock lock(mutex_);
  change();
  if (!closed_) {
    if (const absl::Status written = Write(); !written.ok()) Drop(written);
  }
  ReportFlushed();
  if (!closed_) {
    const bool to_write = established_
                              ? !output_.empty() || nghttp2_session_want_write(session()) != 0
                              : socket_->handshake_blocked();
    if (!armed_ || (to_write && !armed_to_write_)) {
      shared_.loop.Rearm(socket_->descriptor(), to_write);
      armed_ = true;
      armed_to_write_ = to_write;
    }
  }
  auto tasks = std::exchange(deferred_, {});
  EventLoop& loop = shared_.loop;
  lock.unlock();
  for (EventLoop::Task& task : tasks) {
    last_in_task && &task == &tasks.back() ? EventLoop::Continue(std::move(task))
                                           : loop.Post(std::move(task));
  }
}

std::span<char> Connection::RoomInRequest() const {
  const FrameFilter::Data ahead = filter_.DataAhead();
  if (socket_->encrypted() || ahead.bytes < kLeastInPlaceBytes) return {};
  const ServerCall* const call = Find(ahead.stream);
  const std::span<char> room = call == nullptr ? std::span<char>() : call->Room();
  return room.first(std::min(room.size(), ahead.bytes));
}

absl::Status Connection::Read() {
  thread_local std::vector<char> shared_buffer(kReadBytes);
  for (size_t total = 0; total < kTurnBytes;) {
    std::span<char> buffer = RoomInRequest();
    const bool follows_in_place = std::exchange(read_in_place_, !buffer.empty());
    if (buffer.empty()) {
      // The next frame is likely to be as large, and its header says where it belongs.
      buffer =
          std::span(shared_buffer).first(follows_in_place ? FrameFilter::kHeaderBytes : kReadBytes);
    }
    ATTND_ASSIGN(const size_t size, socket_->Read(buffer));
    if (!established_ && socket_->established()) {
      established_ = true;
      certificate_ = socket_->CertifiedName();
    }
    for (absl::string_view input(buffer.data(), size); !input.empty();) {
      const absl::string_view piece = filter_.Next(input);
      const ssize_t parsed = nghttp2_session_mem_recv(
          session(), reinterpret_cast<const uint8_t*>(piece.data()), piece.size());
      if (parsed < 0) return Http2Error(parsed);
    }
    const size_t unsent = nghttp2_session_get_outbound_queue_size(session());
    if (!output_.empty() && unsent > kMostUnsentFrames + 3 * calls_.size()) {
      return Http2Error(NGHTTP2_ERR_FLOODED);
    }
    if (size + (socket_->encrypted() ? Socket::kRecordBytes : 1) <= buffer.size()) break;
    total += size;
  }
  return absl::OkStatus();
}

// Frames are taken from the session only when all earlier ones have left, so its own limit on
// unsent acknowledgements applies to a client that reads nothing.
absl::Status Connection::Write() {
  for (size_t total = 0; established_ && total < kTurnBytes;) {
    if (output_.empty()) {
      ReportFlushed();
      stall_.Reset();
      if (const int sent = nghttp2_session_send(session()); sent != 0) return Http2Error(sent);
      if (output_.empty()) break;
    }
    ATTND_ASSIGN(const size_t size, socket_->Write(output_));
    if (size == 0) break;
    output_.RemovePrefix(size);
    stall_.Moved(static_cast<int64_t>(size));
    total += size;
  }
  const bool over = output_.empty() && nghttp2_session_want_read(session()) == 0 &&
                    nghttp2_session_want_write(session()) == 0;
  // Closing drops what the client has not acknowledged, if it then sends anything.
  if (over && (!going_away_ || socket_->Delivered())) return absl::CancelledError("it has ended");
  return absl::OkStatus();
}

void Connection::ReportFlushed() {
  if (!output_.empty()) return;
  for (const std::shared_ptr<ServerCall>& call : flushing_) call->OutputFlushed();
  flushing_.clear();
}

void Connection::SubmitData(ServerCall& call) const {
  const nghttp2_data_provider provider{.read_callback = Callbacks::NextFrame};
  nghttp2_submit_data(session(), NGHTTP2_FLAG_NONE, call.id_, &provider);
}

ServerCall* Connection::Find(int32_t id) const {
  const auto found = calls_.find(id);
  return found == calls_.end() ? nullptr : found->second.get();
}

void Connection::Remove(int32_t id) {
  auto removed = calls_.extract(id);
  if (!removed) return;
  --shared_.calls;
  removed.mapped()->Closed();
  if (removed.mapped()->sending_) flushing_.push_back(std::move(removed.mapped()));
}

void Connection::Drop(const absl::Status& cause) {
  if (closed_.exchange(true)) return;
  spdlog::debug("the connection from {} is closed: {}", peer_, std::string(cause.message()));
  shared_.loop.Forget(socket_->descriptor());
  socket_.reset();
  output_.Clear();
  std::vector<int32_t> ids;
  ids.reserve(calls_.size());
  for (const auto& [id, call] : calls_) ids.push_back(id);
  for (const int32_t id : ids) Remove(id);
}

void Connection::Tick() {
  Locked([this] {
    if (!output_.empty() && stall_.Tick(shared_.stall_ticks)) {
      spdlog::warn("the connection from {} is closed, as it reads nothing (--stall-seconds)",
                   peer_);
      return Drop(absl::CancelledError("it has stalled"));
    }
    const auto now = std::chrono::steady_clock::now();
    for (const auto& [id, call] : calls_) call->Tick(now);
  });
}

void Connection::EndStreamsWhenIdle(const absl::Status& status) {
  Locked([&] {
    for (const auto& [id, call] : calls_) call->EndWhenIdle(status);
  });
}

void Connection::GoAway(const absl::Status& status) {
  Locked([&] {
    if (!established_) return Drop(status);
    if (std::exchange(going_away_, true)) return;
    for (const auto& [id, call] : calls_) call->End(status);
    nghttp2_submit_goaway(session(), NGHTTP2_FLAG_NONE,
                          nghttp2_session_get_last_proc_stream_id(session()), NGHTTP2_NO_ERROR,
                          nullptr, 0);
  });
}

void Connection::Close() {
  Locked([this] { Drop(absl::CancelledError("the server has closed it")); });
}

}  // namespace attnd::rpc
