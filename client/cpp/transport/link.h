// gRPC over one HTTP/2 connection, which carries one call at a time. gRPC's own library is not
// used: it copies what it receives, and its threads do not survive a fork.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <google/protobuf/io/zero_copy_stream.h>

#include "client/cpp/transport/socket.h"

struct nghttp2_session;

namespace attnd::client {

// Takes one message of `size` bytes as it arrives.
using Reader =
    absl::FunctionRef<absl::Status(google::protobuf::io::ZeroCopyInputStream&, int size)>;

// All work is done on the calling thread. Not thread-safe.
class Link {
 public:
  Link(Socket socket, Settings& settings);
  ~Link();

  bool broken() const { return broken_; }
  // Whether it can begin a call, as far as can be told without sending one.
  bool Reusable();
  // The end of a stream that awaits no answer, as far as can be told with no wait.
  absl::Status CheckOpen();
  // Only a unary call tells the server its deadline.
  absl::Status Begin(const std::string& path, bool unary, const Budget& budget);
  // Sends a message, which is borrowed until the return, and reads the answer. An error ends the
  // call.
  absl::Status Exchange(Pieces request, Reader reader, const Budget& budget);
  // Sends a message, and reads no answer.
  absl::Status Send(Pieces request, const Budget& budget);
  // Tells the server that a stream has no more messages, and does not wait.
  void EndStream();

 private:
  struct Callbacks;
  class Body;

  absl::Status Receive(Reader reader, const Budget& budget);
  // Moves bytes both ways until `done`.
  absl::Status Pump(const Budget& budget, absl::FunctionRef<bool()> done);
  // These return whether any bytes moved.
  bool Write();
  absl::StatusOr<bool> Read();
  absl::Status Wait(const Budget& budget);
  // Why the call has ended, or OK if the server says that all is well.
  absl::Status Outcome() const;

  Socket socket_;
  Settings& settings_;
  std::shared_ptr<nghttp2_session> session_;
  bool greeted_ = false;  // The peer has spoken HTTP/2.
  bool broken_ = false;

  int32_t stream_ = 0;
  bool last_ = false;  // The request ends the client's half of the call.
  bool ended_ = false;
  uint32_t reset_code_ = 0;
  std::map<std::string, std::string> fields_;  // The headers and trailers that matter.

  std::array<char, 5> prefix_{};
  std::deque<std::string_view> request_;  // What HTTP/2 has not taken yet.
  int64_t request_bytes_ = 0;
  std::vector<std::string_view> output_;  // Frames, of which `written_` pieces have left.
  size_t written_ = 0;
  std::deque<std::string> kept_;  // Those of their bytes that are not the request's.
  std::unique_ptr<char[]> buffer_;
  std::deque<std::string_view> input_;  // The call's data in the buffer.

  absl::Time poll_until_;
  bool quick_ = true;  // Whether the last exchange ended within poll_for.
};

}  // namespace attnd::client
