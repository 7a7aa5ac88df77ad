#include "client/cpp/transport/link.h"

#include <algorithm>
#include <cstring>

#include <arpa/inet.h>
#include <google/protobuf/io/coded_stream.h>
#include <nghttp2/nghttp2.h>
#include <poll.h>
#include <sys/socket.h>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "kernels/base/spin.h"

namespace attnd::client {
namespace {

// A read stays in the core's L2 on its way to the tensor. nghttp2 reserves a frame's size.
constexpr size_t kBufferBytes = 256 << 10;
constexpr size_t kMostFieldBytes = 8 << 10;

std::string_view TextOf(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

std::string PercentDecoded(const std::string& text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    int byte = 0;
    const bool escaped = text[i] == '%' && absl::SimpleHexAtoi(text.substr(i + 1, 2), &byte);
    decoded += escaped ? static_cast<char>(byte) : text[i];
    if (escaped) i += 2;
  }
  return decoded;
}

// For an answer that is not gRPC's, such as a proxy's.
absl::Status HttpError(const std::string& status) {
  using enum absl::StatusCode;
  static const auto& codes = *new std::map<std::string, absl::StatusCode>{
      {"400", kInternal},      {"401", kUnauthenticated},   {"403", kPermissionDenied},
      {"404", kUnimplemented}, {"413", kResourceExhausted}, {"429", kUnavailable},
      {"502", kUnavailable},   {"503", kUnavailable},       {"504", kUnavailable}};
  const auto known = codes.find(status);
  return Tagged(ErrorTag::kFinal, {known == codes.end() ? kUnknown : known->second,
                                   "a proxy or another kind of server answered with HTTP status " +
                                       absl::CEscape(status)});
}

}  // namespace

// nghttp2 calls these from Read and Write.
struct Link::Callbacks {
  static Link& Of(void* user) { return *static_cast<Link*>(user); }

  static ssize_t Send(nghttp2_session* /*session*/, const uint8_t* data, size_t size, int /*flags*/,
                      void* user) {
    Of(user).output_.push_back(Of(user).kept_.emplace_back(TextOf(data, size)));
    return static_cast<ssize_t>(size);
  }

  // nghttp2 cuts it to the windows and to the server's largest frame.
  static ssize_t FrameSize(nghttp2_session* /*session*/, uint8_t /*type*/, int32_t /*id*/,
                           int32_t /*connection_window*/, int32_t /*stream_window*/,
                           uint32_t /*most*/, void* user) {
    return std::clamp<int64_t>(Of(user).request_bytes_, 1, kBufferBytes);
  }

  static ssize_t NextFrame(nghttp2_session* /*session*/, int32_t /*id*/, uint8_t* /*buffer*/,
                           size_t most, uint32_t* flags, nghttp2_data_source* /*source*/,
                           void* user) {
    const size_t left = Of(user).request_bytes_;
    if (left == 0 && !Of(user).last_) return NGHTTP2_ERR_DEFERRED;
    *flags |=
        NGHTTP2_DATA_FLAG_NO_COPY | (left <= most && Of(user).last_ ? NGHTTP2_DATA_FLAG_EOF : 0);
    return static_cast<ssize_t>(std::min(left, most));
  }

  static int SendFrame(nghttp2_session* session, nghttp2_frame* /*frame*/, const uint8_t* header,
                       size_t size, nghttp2_data_source* /*source*/, void* user) {
    constexpr size_t kHeaderBytes = 9;
    Link& link = Of(user);
    Send(session, header, kHeaderBytes, 0, user);
    link.request_bytes_ -= static_cast<int64_t>(size);
    while (size > 0) {
      std::string_view& piece = link.request_.front();
      const size_t taken = link.output_.emplace_back(piece.substr(0, size)).size();
      size -= taken;
      piece.remove_prefix(taken);
      if (piece.empty()) link.request_.pop_front();
    }
    return 0;
  }

  static int Header(nghttp2_session* /*session*/, const nghttp2_frame* frame, const uint8_t* name,
                    size_t name_size, const uint8_t* value, size_t value_size, uint8_t /*flags*/,
                    void* user) {
    const std::string key(TextOf(name, name_size));
    if (frame->hd.stream_id == Of(user).stream_ &&
        (key == ":status" || key == "content-type" || key == "grpc-status" ||
         key == "grpc-message" || key == NameOf(ErrorTag::kBusy) ||
         key == NameOf(ErrorTag::kDraining))) {
      Of(user).fields_[key] = TextOf(value, std::min(value_size, kMostFieldBytes));
    }
    return 0;
  }

  static int FrameReceived(nghttp2_session* /*session*/, const nghttp2_frame* frame, void* user) {
    Link& link = Of(user);
    link.greeted_ = true;
    if (frame->hd.stream_id != link.stream_ || frame->hd.type > NGHTTP2_HEADERS) return 0;
    link.ended_ |= (frame->hd.flags & NGHTTP2_FLAG_END_STREAM) != 0;
    // The body of a proxy's error may never end.
    if (frame->hd.type == NGHTTP2_HEADERS) link.ended_ |= Has(ErrorTag::kFinal, link.Outcome());
    return 0;
  }

  static int Data(nghttp2_session* /*session*/, uint8_t /*flags*/, int32_t id, const uint8_t* data,
                  size_t size, void* user) {
    Link& link = Of(user);
    if (id == link.stream_ && !link.ended_ && size > 0) link.input_.push_back(TextOf(data, size));
    return 0;
  }

  static int Closed(nghttp2_session* /*session*/, int32_t id, uint32_t code, void* user) {
    if (id != Of(user).stream_) return 0;
    Of(user).ended_ = true;
    Of(user).reset_code_ = code;
    return 0;
  }

  static nghttp2_session* NewSession(Link& link) {
    nghttp2_session_callbacks* callbacks = nullptr;
    nghttp2_session* session = nullptr;
    if (nghttp2_session_callbacks_new(&callbacks) != 0) throw std::bad_alloc();
    nghttp2_session_callbacks_set_send_callback(callbacks, Send);
    nghttp2_session_callbacks_set_data_source_read_length_callback(callbacks, FrameSize);
    nghttp2_session_callbacks_set_send_data_callback(callbacks, SendFrame);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, Header);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, FrameReceived);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, Data);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, Closed);
    nghttp2_session_client_new(&session, callbacks, &link);
    nghttp2_session_callbacks_del(callbacks);
    if (session == nullptr) throw std::bad_alloc();
    return session;
  }
};

// The next bytes of the call's data, which it waits for.
class Link::Body final : public google::protobuf::io::ZeroCopyInputStream {
 public:
  Body(Link& link, int64_t size, const Budget& budget)
      : link_(link), size_(size), budget_(budget) {}

  bool Next(const void** data, int* size) override {
    if (taken_ == size_ || !status_.ok()) return false;
    std::deque<std::string_view>& input = link_.input_;
    status_ = link_.Pump(budget_, [&] { return link_.ended_ || !input.empty(); });
    if (status_.ok() && input.empty()) status_ = link_.Outcome();
    if (status_.ok() && input.empty())
      status_ = absl::UnavailableError("it ended the call with no answer");
    if (!status_.ok()) return false;
    last_ = input.front().substr(0, size_ - taken_);
    input.front().remove_prefix(last_.size());
    if (input.front().empty()) input.pop_front();
    taken_ += std::ssize(last_);
    *data = last_.data();
    *size = static_cast<int>(last_.size());
    return true;
  }

  void BackUp(int count) override {
    if (count > 0) link_.input_.push_front(last_.substr(last_.size() - count));
    taken_ -= count;
  }

  bool Skip(int count) override {
    const void* data = nullptr;
    for (int size = 0; count > 0 && Next(&data, &size);) count -= size;
    if (count < 0) BackUp(-count);
    return count <= 0;
  }

  int64_t ByteCount() const override { return taken_; }
  const absl::Status& status() const { return status_; }

 private:
  Link& link_;
  const int64_t size_;
  const Budget& budget_;
  int64_t taken_ = 0;
  std::string_view last_;
  absl::Status status_;
};

Link::Link(Socket socket, Settings& settings)
    : socket_(std::move(socket)),
      settings_(settings),
      session_(Callbacks::NewSession(*this), nghttp2_session_del),
      buffer_(new char[kBufferBytes]) {
  const std::array<nghttp2_settings_entry, 3> entries = {
      {{NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
       {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, NGHTTP2_MAX_WINDOW_SIZE},
       {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, 1 << 20}}};
  nghttp2_submit_settings(session_.get(), 0, entries.data(), entries.size());
  nghttp2_session_set_local_window_size(session_.get(), 0, 0, NGHTTP2_MAX_WINDOW_SIZE);
}

Link::~Link() {
  // Closing alone would not tell the server while a forked child has the socket too.
  if (!settings_.origin.inherited()) shutdown(socket_.descriptor(), SHUT_RDWR);
}

bool Link::Reusable() {
  return !broken_ && Read().ok() && nghttp2_session_check_request_allowed(session_.get()) != 0;
}

absl::Status Link::CheckOpen() {
  absl::Status read = Read().status();
  if (!ended_) return read;
  const absl::Status outcome = Outcome();
  return outcome.ok() ? absl::UnavailableError("it has ended the stream") : outcome;
}

absl::Status Link::Begin(const std::string& path, bool unary, const Budget& budget) {
  ATTND_ASSIGN(const std::string token, settings_.secrets.Token());
  const std::string& name = settings_.server_name();
  std::vector<std::pair<std::string, std::string>> fields = {
      {":method", "POST"},
      {":scheme", socket_.secure() ? "https" : "http"},
      {":path", path},
      {":authority", JoinHostPort(name.empty() ? "localhost" : name, settings_.target.port)},
      {"content-type", "application/grpc"},
      {"te", "trailers"}};
  if (!token.empty()) fields.emplace_back("authorization", "Bearer " + token);
  // The header has room for eight digits.
  const int64_t left = absl::ToInt64Milliseconds(budget.deadline - Now());
  if (unary && left < 99'999'999) {
    fields.emplace_back("grpc-timeout", absl::StrCat(std::max<int64_t>(left, 0) + 1, "m"));
  }
  std::vector<nghttp2_nv> pairs;
  pairs.reserve(fields.size());
  for (auto& [key, value] : fields) {
    pairs.push_back({reinterpret_cast<uint8_t*>(key.data()),
                     reinterpret_cast<uint8_t*>(value.data()), key.size(), value.size()});
  }
  const nghttp2_data_provider provider = {.read_callback = Callbacks::NextFrame};
  stream_ = nghttp2_submit_request(session_.get(), nullptr, pairs.data(), pairs.size(), &provider,
                                   nullptr);
  last_ = unary;
  ended_ = false;
  fields_.clear();
  return stream_ > 0 ? absl::OkStatus() : absl::UnavailableError(nghttp2_strerror(stream_));
}

absl::Status Link::Exchange(Pieces request, Reader reader, const Budget& budget) {
  const absl::Time start = Now();
  poll_until_ = quick_ ? std::min(start + budget.poll_for, budget.deadline) : start;
  absl::Status status;
  {
    const std::stop_callback wake(budget.stop, [&] { shutdown(socket_.descriptor(), SHUT_RDWR); });
    status = Send(request, budget);
    if (status.ok()) status = Receive(reader, budget);
  }
  quick_ = Now() < start + budget.poll_for;
  // What is left to send points into the caller's memory.
  broken_ |= request_bytes_ > 0 || written_ < output_.size() || budget.stop.stop_requested() ||
             (!status.ok() && (!ended_ || !input_.empty() || Has(ErrorTag::kFinal, status)));
  // The server's way to end a late call, like a stop request, looks like a broken connection.
  if (IsInDoubt(status)) ATTND_TRY(budget.Check());
  return status;
}

absl::Status Link::Send(Pieces request, const Budget& budget) {
  int64_t size = 0;
  for (const std::string_view piece : request) size += std::ssize(piece);
  if (size > INT32_MAX) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the request has ", size, " bytes, but a message ends at 2 GiB"));
  }
  const uint32_t big_endian = htonl(size);
  std::memcpy(&prefix_[1], &big_endian, sizeof(big_endian));
  request_ = {{prefix_.data(), prefix_.size()}};
  std::ranges::copy_if(request, std::back_inserter(request_), &std::string_view::size);
  request_bytes_ = std::ssize(prefix_) + size;
  nghttp2_session_resume_data(session_.get(), stream_);
  return Pump(budget, [&] {
    return ended_ || !input_.empty() || (request_bytes_ == 0 && written_ == output_.size());
  });
}

absl::Status Link::Receive(Reader reader, const Budget& budget) {
  std::array<char, 5> prefix{};
  Body start(*this, prefix.size(), budget);
  google::protobuf::io::CodedInputStream(&start).ReadRaw(prefix.data(), prefix.size());
  ATTND_TRY(start.status());
  uint32_t size = 0;
  std::memcpy(&size, &prefix[1], sizeof(size));
  size = ntohl(size);
  if (prefix[0] != 0 || size > INT32_MAX) {
    return absl::InternalError("the server's answer is compressed, or has over 2 GiB");
  }
  Body body(*this, size, budget);
  const absl::Status read = reader(body, static_cast<int>(size));
  ATTND_TRY(body.status());
  ATTND_TRY(read);
  if (!last_) return absl::OkStatus();
  ATTND_TRY(Pump(budget, [&] { return ended_ || !input_.empty(); }));
  return input_.empty() ? Outcome() : absl::InternalError("the server has answered twice");
}

void Link::EndStream() {
  if (broken_ || settings_.origin.inherited()) return;
  last_ = true;
  nghttp2_session_resume_data(session_.get(), stream_);
  Write();
}

absl::Status Link::Pump(const Budget& budget, absl::FunctionRef<bool()> done) {
  while (!done()) {
    ATTND_TRY(budget.Check());
    if (Write()) continue;
    ATTND_ASSIGN(const bool read, Read());
    if (!read) ATTND_TRY(Wait(budget));
  }
  return absl::OkStatus();
}

// After a failure it leaves the rest unsent, and Read finds the cause.
bool Link::Write() {
  if (!broken_ && written_ == output_.size()) {
    output_.clear();
    kept_.clear();
    written_ = 0;
    broken_ = nghttp2_session_send(session_.get()) != 0;
  }
  if (broken_ || output_.empty()) return false;
  const absl::StatusOr<size_t> sent = socket_.Write(Pieces(output_).subspan(written_));
  broken_ = !sent.ok();
  for (size_t left = sent.value_or(0); left > 0;) {
    const size_t taken = std::min(left, output_[written_].size());
    output_[written_].remove_prefix(taken);
    left -= taken;
    if (output_[written_].empty()) ++written_;
  }
  return sent.value_or(0) > 0;
}

absl::StatusOr<bool> Link::Read() {
  absl::StatusOr<size_t> size = socket_.Read({buffer_.get(), kBufferBytes});
  const std::string_view bytes(buffer_.get(), size.value_or(0));
  if (!greeted_ && bytes.starts_with("HTTP/1.")) {
    return HttpError(std::string(bytes.substr(bytes.find(' ') + 1, 3)));
  }
  const auto* const data = reinterpret_cast<const uint8_t*>(bytes.data());
  if (size.ok() && !ended_ && nghttp2_session_want_read(session_.get()) == 0) {
    size = absl::UnavailableError("it does not speak HTTP/2");
  } else if (!bytes.empty() && nghttp2_session_mem_recv(session_.get(), data, bytes.size()) < 0) {
    size = absl::UnavailableError("it has broken the rules of HTTP/2");
  }
  if (size.ok()) return !bytes.empty();
  broken_ = true;
  // A server says nothing to a peer that it cannot read, or whose certificate it refuses.
  const std::string& cert = settings_.secrets.given().cert;
  if (greeted_ || (socket_.secure() && cert.empty())) return size.status();
  return WithNote(size.status(), socket_.secure()
                                     ? "it may be that it does not accept the certificate " + cert
                                     : "if it uses TLS, give its CA, as ATTND_CLIENT_CA does");
}

absl::Status Link::Wait(const Budget& budget) {
  const int16_t events = !broken_ && written_ < output_.size() ? POLLIN | POLLOUT : POLLIN;
  pollfd wanted = {.fd = socket_.descriptor(), .events = events};
  const auto ready = [&] { return poll(&wanted, 1, 0) > 0; };
  const auto left = absl::ToChronoNanoseconds(poll_until_ - Now());
  if (left.count() > 0 && ThisThreadsSpinner().YieldingUntil(ready, left)) return absl::OkStatus();
  return budget.Await(wanted.fd, events).status();
}

absl::Status Link::Outcome() const {
  const auto field = [&](const char* name) {
    const auto found = fields_.find(name);
    return found == fields_.end() ? std::string() : found->second;
  };
  int code = 0;
  if (absl::SimpleAtoi(field("grpc-status"), &code)) {
    // No caller is told so of its own cancellation, so it is a server that is stopping.
    const auto given = static_cast<absl::StatusCode>(code);
    absl::Status status(
        given == absl::StatusCode::kCancelled ? absl::StatusCode::kUnavailable : given,
        PercentDecoded(field("grpc-message")));
    for (const ErrorTag tag : {ErrorTag::kBusy, ErrorTag::kDraining}) {
      if (fields_.contains(NameOf(tag))) status = Tagged(tag, status);
    }
    return status;
  }
  const std::string http = field(":status");
  if (http > "200" || (http == "200" && !field("content-type").starts_with("application/grpc"))) {
    return HttpError(http);
  }
  const absl::Status reset = absl::UnavailableError(
      absl::StrCat("it has reset the stream (", nghttp2_http2_strerror(reset_code_), ")"));
  // The server is there, and has turned the stream away, so the call is tried again as a busy one.
  const bool turned_away = reset_code_ == NGHTTP2_REFUSED_STREAM || reset_code_ == NGHTTP2_CANCEL ||
                           reset_code_ == NGHTTP2_ENHANCE_YOUR_CALM;
  return turned_away ? Tagged(ErrorTag::kBusy, reset) : reset;
}

}  // namespace attnd::client
