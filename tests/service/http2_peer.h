// Speaks HTTP/2 to a server by hand, to do what gRPC's clients hide: stop midway, or not read.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kernels/base/descriptor.h"

namespace attnd::test {

class Http2Peer {
 public:
  enum Type : uint8_t {
    kData = 0,
    kHeaders = 1,
    kReset = 3,
    kSettings = 4,
    kPing = 6,
    kWindow = 8
  };
  static constexpr uint8_t kEndStream = 1;

  struct Frame {
    uint8_t type = 0;
    uint8_t flags = 0;
    uint32_t stream = 0;
    std::string payload;
  };

  // The address is on 127.0.0.1. `window` is how much of each response the peer lets come.
  explicit Http2Peer(const std::string& address, uint32_t window = 65535);

  // These return false once the server has closed the connection.
  bool SendBytes(const std::string& bytes) const;
  bool Send(const Frame& frame) const { return SendBytes(Encode(frame)); }
  // Returns the new stream. An empty token is not sent.
  uint32_t Open(const std::string& path, const std::string& token = "");
  // Announces a message of `size` and sends `bytes` of it, as windows allow. Returns how many it
  // had sent when the stream ended, or all.
  size_t SendMessage(uint32_t stream, size_t size, const std::string& bytes);
  // Reads until the server ends the stream or the connection.
  void AwaitEnd(uint32_t stream);
  // Whether the connection is open, once the server has read all that was sent.
  bool Ping();

  static std::string Encode(const Frame& frame);
  static Frame Headers(uint32_t stream, const std::string& path, const std::string& token = "");
  static std::string Prefix(size_t size);

 private:
  // It applies settings and window updates.
  std::optional<Frame> Receive();
  static bool Ends(const std::optional<Frame>& frame, uint32_t stream);

  Descriptor socket_;
  uint32_t last_stream_ = 0;
  int64_t initial_window_ = 65535;
  int64_t connection_window_ = 65535;
  int64_t stream_credit_ = 0;  // Of the last stream, beside the initial window.
};

}  // namespace attnd::test
