#include "server/rpc/convert/wire.h"

#include <string>

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>

#include "absl/container/inlined_vector.h"
#include "kernels/base/field_prefix.h"
#include "kernels/base/status_macros.h"
#include "server/base/utf8.h"
#include "server/rpc/convert/checks.h"

namespace attnd::rpc {
namespace {

namespace pb = google::protobuf;

// A tag is a field's number above these three bits. See protobuf.dev/programming-guides/encoding.
enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
constexpr int kWireTypeBits = 3;

// The API has no groups.
WireType WireTypeOf(const pb::FieldDescriptor& field) {
  switch (field.type()) {
    case pb::FieldDescriptor::TYPE_DOUBLE:
    case pb::FieldDescriptor::TYPE_FIXED64:
    case pb::FieldDescriptor::TYPE_SFIXED64:
      return WireType::kFixed64;
    case pb::FieldDescriptor::TYPE_FLOAT:
    case pb::FieldDescriptor::TYPE_FIXED32:
    case pb::FieldDescriptor::TYPE_SFIXED32:
      return WireType::kFixed32;
    case pb::FieldDescriptor::TYPE_BYTES:
    case pb::FieldDescriptor::TYPE_STRING:
    case pb::FieldDescriptor::TYPE_MESSAGE:
      return WireType::kDelimited;
    default:
      return WireType::kVarint;
  }
}

// Names are quoted in errors, which travel in headers.
constexpr int kMaxStringBytes = 256;

// Walks the encoded fields without building anything.
class Scanner {
 public:
  explicit Scanner(absl::string_view bytes)
      : input_(reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size())) {}

  // No message of the API contains itself, so the depth is bounded.
  // `path` is null for the request itself.
  absl::Status Scan(const pb::Descriptor& type, const Field* path, int size) {
    const auto limit = input_.PushLimit(size);
    const Field name = path == nullptr ? "the request" : *path;
    absl::InlinedVector<int, 16> repeats(type.field_count());
    while (input_.BytesUntilLimit() > 0) {
      const uint32_t tag = input_.ReadTag();
      const auto number = static_cast<int>(tag >> kWireTypeBits);
      if (number == 0) return Refuse(name, absl::StrCat("is not a valid ", type.full_name()));
      const pb::FieldDescriptor* field = type.FindFieldByNumber(number);
      if (field == nullptr) {
        return Refuse(name, absl::StrCat("has field number ", number, ", which ", type.full_name(),
                                         " does not have in release " ATTND_VERSION));
      }
      const Field child = path == nullptr ? Field(field->name()) : path->Dot(field->name());
      const bool listed =
          field->is_repeated() && field->type() == pb::FieldDescriptor::TYPE_MESSAGE;
      ATTND_TRY(ScanField(*field, tag, listed ? child[repeats[field->index()]++] : child));
    }
    input_.PopLimit(limit);
    return absl::OkStatus();
  }

 private:
  static absl::Status Refuse(const Field& path, const std::string& fault) {
    return Invalid(path.str(), " ", fault);
  }

  absl::Status ScanField(const pb::FieldDescriptor& field, uint32_t tag, const Field& path) {
    const auto wire_type = static_cast<WireType>(tag & ((1U << kWireTypeBits) - 1));
    const bool delimited = wire_type == WireType::kDelimited;
    const bool packed = delimited && field.is_packable();
    if (!packed && wire_type != WireTypeOf(field)) {
      return Refuse(path, absl::StrCat("is not encoded as ", field.type_name()));
    }
    int size = 0;
    const bool whole = delimited
                           ? input_.ReadVarintSizeAsInt(&size) && size <= input_.BytesUntilLimit()
                           : SkipNumber(wire_type);
    if (!whole) return Refuse(path, "is cut short");
    fields_ += packed ? 1 + int64_t{size} : 1;
    if (fields_ > kMaxFields) {
      return Refuse(path,
                    absl::StrCat("takes the request past its limit of ", kMaxFields, " fields"));
    }
    if (!delimited) return absl::OkStatus();
    if (field.message_type() != nullptr) return Scan(*field.message_type(), &path, size);
    if (field.type() == pb::FieldDescriptor::TYPE_STRING) return ScanString(path, size);
    return input_.Skip(size) ? absl::OkStatus() : Refuse(path, "is cut short");
  }

  bool SkipNumber(WireType type) {
    uint64_t ignored = 0;
    if (type == WireType::kVarint) return input_.ReadVarint64(&ignored);
    return input_.Skip(type == WireType::kFixed64 ? 8 : 4);
  }

  absl::Status ScanString(const Field& path, int size) {
    std::string text;
    if (size > kMaxStringBytes || !input_.ReadString(&text, size) || !IsUtf8(text)) {
      return Refuse(path, absl::StrCat("must be at most ", kMaxStringBytes, " bytes of UTF-8"));
    }
    return absl::OkStatus();
  }

  pb::io::CodedInputStream input_;
  int64_t fields_ = 0;
};

}  // namespace

absl::Status CheckFields(absl::string_view bytes, const pb::Descriptor& type) {
  return Scanner(bytes).Scan(type, nullptr, static_cast<int>(bytes.size()));
}

absl::Status Parse(absl::string_view bytes, pb::Message& message) {
  if (bytes.empty()) return absl::OkStatus();
  ATTND_TRY(CheckFields(bytes, *message.GetDescriptor()));
  if (message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return absl::OkStatus();
  return Invalid("the request is not a valid ", message.GetTypeName());
}

absl::Cord Serialize(const pb::Message& message) { return absl::Cord(message.SerializeAsString()); }

OutputTensor::OutputTensor(v1::DataType dtype, absl::Span<const int64_t> shape) {
  header_.set_dtype(dtype);
  header_.mutable_shape()->Assign(shape.begin(), shape.end());
}

absl::Status OutputTensor::Allocate(BufferPool& buffers, int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  BufferPool::Loan loan = buffers.TakeZeros(bytes);
  memory_ = loan.get();
  if (memory_ == nullptr) return absl::ResourceExhaustedError("the server is out of memory");
  data_ = absl::MakeCordFromExternal({static_cast<char*>(memory_), static_cast<size_t>(bytes)},
                                     [loan = std::move(loan)] {});
  return absl::OkStatus();
}

void Response::Add(int number, const OutputTensor& tensor) {
  const size_t size = tensor.data_.size();
  std::string head = tensor.header_.SerializeAsString();
  if (!tensor.header_.has_slice()) head += FieldPrefix(v1::Tensor::kDataFieldNumber, size);
  bytes_.Append(FieldPrefix(number, head.size() + size) + head);
  bytes_.Append(tensor.data_);
}

absl::Cord Response::Finish(const pb::Message& rest) {
  bytes_.Append(rest.SerializeAsString());
  return std::move(bytes_);
}

}  // namespace attnd::rpc
