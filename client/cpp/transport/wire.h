// Serializes messages to lists of byte ranges, and parses them back.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "attnd/raw_stream.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd::client {

using Message = google::protobuf::MessageLite;

// Serializes one message a few fields at a time, so that tensors' data is borrowed and not copied.
class Encoder {
 public:
  // All the fields that `message` has.
  void AddFields(const Message& message);
  void AddField(int number, const Message& value);
  // The tensor is `header`, which has no storage, with `data`.
  void AddTensor(int number, const v1::Tensor& header, std::string_view data);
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
v1::Tensor HeaderOf(const v1::Tensor& tensor);

absl::Status Decode(Pieces pieces, Message& message);

}  // namespace attnd::client
