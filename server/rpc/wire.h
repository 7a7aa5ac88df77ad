// Messages to and from gRPC's buffers.
#pragma once

#include <cstdint>
#include <vector>

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd::rpc {

// Parses `buffer` and empties it. Beyond what protobuf checks, it refuses unknown fields, and
// messages of so many small fields that they would grow many times over in memory.
absl::Status Parse(grpc::ByteBuffer& buffer, google::protobuf::Message& message);

grpc::ByteBuffer Serialize(const google::protobuf::Message& message);

// A tensor of a response. A kernel writes the very memory that is sent, so nothing is copied.
class OutputTensor {
 public:
  // The memory is not cleared.
  absl::Status Allocate(v1::DataType dtype, const std::vector<int64_t>& shape, int64_t bytes);
  void* data() const { return const_cast<uint8_t*>(data_.begin()); }

  // Appends the tensor as field `number` of a message.
  void AppendTo(std::vector<grpc::Slice>& message, int number) const;

 private:
  v1::Tensor header_;
  grpc::Slice data_;
};

}  // namespace attnd::rpc
