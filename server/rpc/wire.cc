#include "server/rpc/wire.h"

#include <array>
#include <cstdlib>
#include <map>
#include <string>

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "absl/strings/str_cat.h"
#include "kernels/api/status_macros.h"

namespace attnd::rpc {
namespace {

namespace pb = google::protobuf;
using pb::internal::WireFormat;
using pb::internal::WireFormatLite;

// Counts fields, and the bytes of packed ones. The largest legal batch needs half of it.
constexpr int64_t kMaxFields = 1 << 21;
// Names are quoted in errors, which travel in headers.
constexpr int kMaxStringBytes = 256;

// Walks the encoded fields without building anything.
class Scanner {
 public:
  explicit Scanner(pb::io::ZeroCopyInputStream* stream) : input_(stream) {}

  // No message of the API contains itself, so the depth is bounded.
  absl::Status Scan(const pb::Descriptor& type, const std::string& path, int size) {
    const auto limit = input_.PushLimit(size);
    const std::string name = path.empty() ? "the request" : path;
    std::map<int, int> repeats;
    while (input_.BytesUntilLimit() > 0) {
      const uint32_t tag = input_.ReadTag();
      const int number = WireFormatLite::GetTagFieldNumber(tag);
      if (number == 0) return Refuse(name, "is not a valid " + type.full_name());
      const pb::FieldDescriptor* field = type.FindFieldByNumber(number);
      if (field == nullptr) {
        return Refuse(name, absl::StrCat("has field number ", number, ", which ", type.full_name(),
                                         " does not have in release " ATTND_VERSION));
      }
      std::string child = absl::StrCat(path, path.empty() ? "" : ".", field->name());
      if (field->is_repeated() && field->message_type() != nullptr) {
        absl::StrAppend(&child, "[", repeats[number]++, "]");
      }
      ATTND_TRY(ScanField(*field, tag, child));
    }
    input_.PopLimit(limit);
    return absl::OkStatus();
  }

 private:
  static absl::Status Refuse(const std::string& path, const std::string& fault) {
    return absl::InvalidArgumentError(absl::StrCat(path, " ", fault));
  }

  absl::Status ScanField(const pb::FieldDescriptor& field, uint32_t tag, const std::string& path) {
    const auto wire_type = WireFormatLite::GetTagWireType(tag);
    const bool delimited = wire_type == WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
    const bool packed = delimited && field.is_packable();
    if (!packed && wire_type != WireFormat::WireTypeForFieldType(field.type())) {
      return Refuse(path, absl::StrCat("is not encoded as ", field.type_name()));
    }
    int size = 0;
    const bool whole = delimited
                           ? input_.ReadVarintSizeAsInt(&size) && size <= input_.BytesUntilLimit()
                           : WireFormatLite::SkipField(&input_, tag);
    if (!whole) return Refuse(path, "is cut short");
    fields_ += packed ? 1 + int64_t{size} : 1;
    if (fields_ > kMaxFields) {
      return Refuse(path,
                    absl::StrCat("takes the request past its limit of ", kMaxFields, " fields"));
    }
    if (field.message_type() != nullptr) return Scan(*field.message_type(), path, size);
    if (field.type() == pb::FieldDescriptor::TYPE_STRING) return ScanString(path, size);
    input_.Skip(size);
    return absl::OkStatus();
  }

  absl::Status ScanString(const std::string& path, int size) {
    std::string text;
    if (size > kMaxStringBytes || !input_.ReadString(&text, size) ||
        !pb::internal::IsStructurallyValidUTF8(text)) {
      return Refuse(path, absl::StrCat("must be at most ", kMaxStringBytes, " bytes of UTF-8"));
    }
    return absl::OkStatus();
  }

  pb::io::CodedInputStream input_;
  int64_t fields_ = 0;
};

// What precedes `size` bytes of a length-delimited field.
std::string FieldPrefix(int number, uint64_t size) {
  std::array<uint8_t, 16> prefix{};
  uint8_t* end = WireFormatLite::WriteTagToArray(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED,
                                                 prefix.data());
  return {prefix.data(), pb::io::CodedOutputStream::WriteVarint64ToArray(size, end)};
}

}  // namespace

absl::Status Parse(grpc::ByteBuffer& buffer, pb::Message& message) {
  if (buffer.Length() == 0) return absl::OkStatus();
  {
    grpc::ProtoBufferReader reader(&buffer);
    ATTND_TRY(
        Scanner(&reader).Scan(*message.GetDescriptor(), "", static_cast<int>(buffer.Length())));
  }
  {
    grpc::ProtoBufferReader reader(&buffer);
    if (!message.ParseFromZeroCopyStream(&reader)) {
      return absl::InvalidArgumentError("the request is not a valid " + message.GetTypeName());
    }
  }
  buffer.Clear();
  return absl::OkStatus();
}

grpc::ByteBuffer Serialize(const pb::Message& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

absl::Status OutputTensor::Allocate(v1::DataType dtype, const std::vector<int64_t>& shape,
                                    int64_t bytes) {
  header_.set_dtype(dtype);
  header_.mutable_shape()->Assign(shape.begin(), shape.end());
  if (bytes == 0) return absl::OkStatus();
  // gRPC's own allocator aborts when it fails.
  void* memory = std::malloc(bytes);
  if (memory == nullptr) return absl::ResourceExhaustedError("the server is out of memory");
  data_ = grpc::Slice(memory, bytes, std::free);
  return absl::OkStatus();
}

void OutputTensor::AppendTo(std::vector<grpc::Slice>& message, int number) const {
  const std::string head =
      header_.SerializeAsString() + FieldPrefix(v1::Tensor::kDataFieldNumber, data_.size());
  message.emplace_back(FieldPrefix(number, head.size() + data_.size()) + head);
  message.push_back(data_);
}

}  // namespace attnd::rpc
