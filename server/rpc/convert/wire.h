// Messages to and from bytes.
#pragma once

#include <cstdint>
#include <string>

#include <google/protobuf/message.h>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/types/span.h"
#include "attnd/v1/attnd.pb.h"
#include "server/base/buffer_pool.h"

namespace attnd::rpc {

// Beyond what protobuf checks, it refuses unknown fields, and messages of so many small fields that
// they would grow many times over in memory.
absl::Status CheckFields(absl::string_view bytes, const google::protobuf::Descriptor& type);
// It checks the fields first.
absl::Status Parse(absl::string_view bytes, google::protobuf::Message& message);

absl::Cord Serialize(const google::protobuf::Message& message);

// A tensor of a response. A kernel writes the very memory that is sent, so nothing is copied.
class OutputTensor {
 public:
  OutputTensor(v1::DataType dtype, absl::Span<const int64_t> shape);

  // The memory is cleared, so that not even a faulty kernel can send what another caller left
  // there.
  absl::Status Allocate(BufferPool& buffers, int64_t bytes);
  void* data() const { return memory_; }
  // The tensor lies in a region instead.
  void Refer(const v1::RegionSlice& slice) { *header_.mutable_slice() = slice; }

 private:
  friend class Response;

  v1::Tensor header_;
  void* memory_ = nullptr;
  absl::Cord data_;  // It owns the memory.
};

// Encodes a message that has output tensors.
class Response {
 public:
  // As field `number`.
  void Add(int number, const OutputTensor& tensor);
  // `rest` has the message's other fields.
  absl::Cord Finish(const google::protobuf::Message& rest);

 private:
  absl::Cord bytes_;
};

}  // namespace attnd::rpc
