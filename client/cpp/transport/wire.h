// Serializes and parses messages, without copying their tensors' data.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream.h>

#include "attnd/raw_stream.h"
#include "client/cpp/base/views.h"

namespace attnd::client {

using Message = google::protobuf::MessageLite;

// The largest message that a server takes.
struct PartLimits {
  int64_t bytes = 0;  // Of a request, and of a response.
  int64_t sequences = 0;
};

// Every server accepts a call of this size, so it can be sent without asking for the limits.
constexpr PartLimits kAlwaysFits = {.bytes = 64 << 10, .sequences = 256};

// Serializes one message a few fields at a time, so that tensors' data is borrowed and not copied.
class Encoder {
 public:
  // All the fields that `message` has.
  void AddFields(const Message& message);
  void AddField(int number, const Message& value);
  // The tensor is `header`, which has no storage, with the bytes of a view on the host.
  void AddTensor(int number, const v1::Tensor& header, const TensorView& data);
  void AddBytes(int number, std::string_view data);
  // Field `number` is the message that `add` builds.
  void AddNested(int number, absl::FunctionRef<void()> add);

  Pieces pieces() const { return pieces_; }

 private:
  void Keep(std::string bytes);

  std::deque<std::string> kept_;  // Never moves its elements.
  std::vector<std::string_view> pieces_;
};

// A tensor's type and shape.
v1::Tensor HeaderOf(const TensorView& view);

inline TensorView BytesView(std::string_view bytes) {
  return TensorView::Dense(v1::DATA_TYPE_INT8, {std::ssize(bytes)}, bytes.data());
}

// Reads a whole message's bytes.
inline auto Into(std::string& bytes) {
  return [&bytes](google::protobuf::io::ZeroCopyInputStream& input, int size) {
    google::protobuf::io::CodedInputStream(&input).ReadString(&bytes, size);
    return absl::OkStatus();
  };
}

// Where a response goes. The data of its tensor fields 1 and 2 goes straight to those views on the
// host, if they are there, and not into the message.
struct Reply {
  absl::Status operator()(google::protobuf::io::ZeroCopyInputStream& bytes, int size) const;

  Message& message;
  TensorView first;
  TensorView second;
};

}  // namespace attnd::client
