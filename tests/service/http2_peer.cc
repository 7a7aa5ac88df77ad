#include "tests/service/http2_peer.h"

#include <algorithm>
#include <stdexcept>

#include <arpa/inet.h>
#include <sys/socket.h>

namespace attnd::test {
namespace {

constexpr uint8_t kAck = 1;
constexpr uint8_t kEndHeaders = 4;
constexpr uint32_t kInitialWindowSetting = 4;
constexpr int64_t kFrameBytes = 16384;

std::string ToBigEndian(size_t number, int bytes) {
  std::string text;
  while (bytes-- > 0) text += static_cast<char>(number >> (8 * bytes));
  return text;
}

uint32_t FromBigEndian(const std::string& text) {
  uint32_t number = 0;
  for (const char byte : text) number = number << 8 | static_cast<uint8_t>(byte);
  return number;
}

// HPACK's plain form, for names and values of under 127 bytes.
std::string Literal(const std::string& name, const std::string& value) {
  return ToBigEndian(name.size(), 2) + name + ToBigEndian(value.size(), 1) + value;
}

}  // namespace

Http2Peer::Http2Peer(const std::string& address, uint32_t window)
    : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  const sockaddr_in server{.sin_family = AF_INET,
                           .sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1))),
                           .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const timeval patience{.tv_sec = 120};
  setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
  if (connect(socket_.get(), reinterpret_cast<const sockaddr*>(&server), sizeof(server)) != 0) {
    throw std::runtime_error("cannot connect to " + address);
  }
  SendBytes("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
  Send({kSettings, 0, 0, ToBigEndian(kInitialWindowSetting, 2) + ToBigEndian(window, 4)});
  Send({kWindow, 0, 0, ToBigEndian(1 << 30, 4)});
}

std::string Http2Peer::Encode(const Frame& frame) {
  return ToBigEndian(frame.payload.size(), 3) + ToBigEndian(frame.type, 1) +
         ToBigEndian(frame.flags, 1) + ToBigEndian(frame.stream, 4) + frame.payload;
}

Http2Peer::Frame Http2Peer::Headers(uint32_t stream, const std::string& path,
                                    const std::string& token) {
  return {kHeaders, kEndHeaders, stream,
          Literal(":method", "POST") + Literal(":scheme", "http") + Literal(":path", path) +
              Literal(":authority", "localhost") + Literal("te", "trailers") +
              Literal("content-type", "application/grpc") +
              (token.empty() ? "" : Literal("authorization", "Bearer " + token))};
}

std::string Http2Peer::Prefix(size_t size) { return ToBigEndian(size, 5); }

bool Http2Peer::SendBytes(const std::string& bytes) const {
  return send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

uint32_t Http2Peer::Open(const std::string& path, const std::string& token) {
  last_stream_ = (last_stream_ + 1) | 1;
  stream_credit_ = 0;
  Send(Headers(last_stream_, path, token));
  return last_stream_;
}

size_t Http2Peer::SendMessage(uint32_t stream, size_t size, const std::string& bytes) {
  const std::string prefix = Prefix(size);
  Send({kData, 0, stream, prefix});
  stream_credit_ -= std::ssize(prefix);
  connection_window_ -= std::ssize(prefix);
  size_t sent = 0;
  while (sent < bytes.size()) {
    const int64_t room =
        std::min({kFrameBytes, connection_window_, initial_window_ + stream_credit_});
    if (room <= 0) {
      if (Ends(Receive(), stream)) break;
      continue;
    }
    const std::string piece = bytes.substr(sent, room);
    if (!Send({kData, 0, stream, piece})) break;
    sent += piece.size();
    stream_credit_ -= std::ssize(piece);
    connection_window_ -= std::ssize(piece);
  }
  return sent;
}

bool Http2Peer::Ends(const std::optional<Frame>& frame, uint32_t stream) {
  return !frame ||
         (frame->stream == stream &&
          (frame->type == kReset || (frame->type == kHeaders && (frame->flags & kEndStream) != 0)));
}

void Http2Peer::AwaitEnd(uint32_t stream) {
  while (!Ends(Receive(), stream)) {
  }
}

bool Http2Peer::Ping() {
  Send({kPing, 0, 0, "12345678"});
  while (const std::optional<Frame> frame = Receive()) {
    if (frame->type == kPing && frame->flags == kAck) return true;
  }
  return false;
}

std::optional<Http2Peer::Frame> Http2Peer::Receive() {
  const auto read = [this](std::string& bytes, size_t size) {
    bytes.resize(size);
    return size == 0 || recv(socket_.get(), bytes.data(), size, MSG_WAITALL) == std::ssize(bytes);
  };
  std::string header;
  if (!read(header, 9)) return std::nullopt;
  Frame frame{static_cast<uint8_t>(header[3]), static_cast<uint8_t>(header[4]),
              FromBigEndian(header.substr(5))};
  if (!read(frame.payload, FromBigEndian(header.substr(0, 3)))) return std::nullopt;
  if (frame.type == kWindow && frame.stream == 0)
    connection_window_ += FromBigEndian(frame.payload);
  if (frame.type == kWindow && frame.stream == last_stream_ && last_stream_ != 0) {
    stream_credit_ += FromBigEndian(frame.payload);
  }
  if (frame.type == kSettings && frame.flags != kAck) {
    for (size_t at = 0; at < frame.payload.size(); at += 6) {
      if (FromBigEndian(frame.payload.substr(at, 2)) != kInitialWindowSetting) continue;
      initial_window_ = FromBigEndian(frame.payload.substr(at + 2, 4));
    }
    Send({kSettings, kAck});
  }
  return frame;
}

}  // namespace attnd::test
