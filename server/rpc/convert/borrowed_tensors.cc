#include "server/rpc/convert/borrowed_tensors.h"

#include <cstring>

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/unknown_field_set.h>
#include <google/protobuf/wire_format_lite.h>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/rpc/convert/wire.h"

namespace attnd::rpc {
namespace {

namespace pb = google::protobuf;
using pb::internal::WireFormatLite;

// A tensor that borrows has its data's address and size as unknown fields. No client can forge
// them, since CheckFields refuses all unknown fields.
constexpr int kAddressField = 1001;
constexpr int kSizeField = 1002;

// Masks and tables lie deeper, and are copied by those who check them.
bool MayBorrow(const pb::FieldDescriptor& field) {
  return !field.is_repeated() && (field.message_type() == v1::Tensor::descriptor() ||
                                  field.message_type() == v1::FusedStep::descriptor() ||
                                  field.message_type() == v1::Select::descriptor());
}

// Merges a message's fields in their order, so a field that comes twice acts as it does in
// protobuf. The bytes have passed CheckFields.
class Borrower {
 public:
  explicit Borrower(bool align) : align_(align) {}

  // No message of the API contains itself, so the depth is bounded.
  bool Merge(std::span<char> bytes, pb::Message& message) {
    const pb::Descriptor& type = *message.GetDescriptor();
    const bool is_tensor = &type == v1::Tensor::descriptor();
    pb::io::CodedInputStream input = Reader(bytes);
    int merged = 0;
    for (int start = 0; start < std::ssize(bytes); start = input.CurrentPosition()) {
      const uint32_t tag = input.ReadTag();
      const pb::FieldDescriptor& field =
          *type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
      if (is_tensor ? field.number() != v1::Tensor::kDataFieldNumber : !MayBorrow(field)) {
        if (!WireFormatLite::SkipField(&input, tag)) return false;
        continue;
      }
      int size = 0;
      if (!input.ReadVarintSizeAsInt(&size) || !input.Skip(size) ||
          !MergeByCopying(bytes.subspan(merged, start - merged), message)) {
        return false;
      }
      merged = input.CurrentPosition();
      const std::span<char> value = bytes.subspan(merged - size, size);
      if (is_tensor) {
        SetData(value, static_cast<v1::Tensor&>(message));
      } else if (!Merge(value, *message.GetReflection()->MutableMessage(&message, &field))) {
        return false;
      }
    }
    return MergeByCopying(bytes.subspan(merged), message);
  }

  int64_t borrowed() const { return borrowed_; }

 private:
  static pb::io::CodedInputStream Reader(std::span<char> bytes) {
    return pb::io::CodedInputStream(reinterpret_cast<const uint8_t*>(bytes.data()),
                                    static_cast<int>(bytes.size()));
  }

  static bool MergeByCopying(std::span<char> bytes, pb::Message& message) {
    pb::io::CodedInputStream input = Reader(bytes);
    return bytes.empty() || message.MergeFromCodedStream(&input);
  }

  void SetData(std::span<char> data, v1::Tensor& tensor) {
    pb::UnknownFieldSet& loan = *v1::Tensor::GetReflection()->MutableUnknownFields(&tensor);
    loan.Clear();
    if (std::ssize(data) < kLeastBorrowedBytes) return tensor.set_data(data.data(), data.size());
    // It moves over its own tag and size, which take at least four bytes and have been read.
    const size_t excess = align_ ? reinterpret_cast<uintptr_t>(data.data()) % alignof(float) : 0;
    char* const start = data.data() - excess;
    if (excess > 0) std::memmove(start, data.data(), data.size());
    tensor.set_data("");
    loan.AddFixed64(kAddressField, reinterpret_cast<uintptr_t>(start));
    loan.AddFixed64(kSizeField, data.size());
    borrowed_ += std::ssize(data);
  }

  const bool align_;
  int64_t borrowed_ = 0;
};

}  // namespace

absl::StatusOr<int64_t> ParseBorrowing(std::span<char> bytes, bool align, pb::Message& message) {
  const absl::string_view view(bytes.data(), bytes.size());
  if (std::ssize(bytes) < kLeastBorrowedBytes) {
    ATTND_TRY(Parse(view, message));
    return 0;
  }
  ATTND_TRY(CheckFields(view, *message.GetDescriptor()));
  Borrower borrower(align);
  if (borrower.Merge(bytes, message)) return borrower.borrowed();
  return Invalid("the request is not a valid ", message.GetTypeName());
}

absl::string_view DataOf(const v1::Tensor& tensor) {
  if (!tensor.has_data() || !tensor.data().empty()) return tensor.data();
  const pb::UnknownFieldSet& loan = v1::Tensor::GetReflection()->GetUnknownFields(tensor);
  if (loan.empty()) return tensor.data();
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<const char*>(loan.field(0).fixed64()), loan.field(1).fixed64()};
}

}  // namespace attnd::rpc
