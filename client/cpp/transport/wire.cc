#include "client/cpp/transport/wire.h"

#include <array>

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include "kernels/base/field_prefix.h"

namespace attnd::client {
namespace {

namespace io = google::protobuf::io;
using google::protobuf::internal::WireFormatLite;

absl::Status ReadTensor(io::CodedInputStream& input, const TensorView& view, int64_t& filled) {
  const auto limit = input.ReadLengthAndPushLimit();
  bool good = true;
  for (uint32_t tag = 0; good && (tag = input.ReadTag()) != 0;) {
    if (tag != TagOf(v1::Tensor::kDataFieldNumber)) {
      good = WireFormatLite::SkipField(&input, tag);
      continue;
    }
    int size = 0;
    good = input.ReadVarintSizeAsInt(&size) && size == view.bytes();
    ForEachRun(view, [&](char* run, int64_t bytes) { good = good && input.ReadRaw(run, bytes); });
    filled = size;
  }
  input.PopLimit(limit);
  return good ? absl::OkStatus() : WrongSize();
}

}  // namespace

void Encoder::Keep(std::string bytes) { pieces_.push_back(kept_.emplace_back(std::move(bytes))); }

void Encoder::AddFields(const Message& message) { Keep(message.SerializeAsString()); }

void Encoder::AddField(int number, const Message& value) {
  std::string bytes = value.SerializeAsString();
  Keep(FieldPrefix(number, bytes.size()));
  Keep(std::move(bytes));
}

void Encoder::AddTensor(int number, const v1::Tensor& header, const TensorView& data) {
  const std::string start =
      header.SerializeAsString() + FieldPrefix(v1::Tensor::kDataFieldNumber, data.bytes());
  Keep(FieldPrefix(number, start.size() + data.bytes()) + start);
  ForEachRun(data, [&](char* run, int64_t size) { pieces_.emplace_back(run, size); });
}

void Encoder::AddBytes(int number, std::string_view data) {
  Keep(FieldPrefix(number, data.size()));
  pieces_.push_back(data);
}

void Encoder::AddNested(int number, absl::FunctionRef<void()> add) {
  const size_t prefix = pieces_.size();
  pieces_.emplace_back();
  add();
  size_t size = 0;
  for (const std::string_view piece : pieces().subspan(prefix)) size += piece.size();
  pieces_[prefix] = kept_.emplace_back(FieldPrefix(number, size));
}

v1::Tensor HeaderOf(const TensorView& view) {
  v1::Tensor header;
  header.set_dtype(view.dtype);
  header.mutable_shape()->Assign(view.shape.begin(), view.shape.end());
  return header;
}

absl::Status Reply::operator()(io::ZeroCopyInputStream& bytes, int size) const {
  const auto check = [&](bool parsed) {
    if (parsed) return absl::OkStatus();
    return absl::InternalError("the server's answer is not a " +
                               std::string(message.GetTypeName()));
  };
  if (!first && !second) return check(message.ParseFromBoundedZeroCopyStream(&bytes, size));
  std::string rest;
  std::array<int64_t, 2> filled{};
  {
    io::CodedInputStream input(&bytes);
    io::StringOutputStream sink(&rest);
    io::CodedOutputStream others(&sink);
    for (uint32_t tag = 0; (tag = input.ReadTag()) != 0;) {
      const bool is_second = tag == TagOf(2) && second;
      if (!is_second && !(tag == TagOf(1) && first)) {
        ATTND_TRY(check(WireFormatLite::SkipField(&input, tag, &others)));
      } else {
        ATTND_TRY(ReadTensor(input, is_second ? second : first, filled[is_second]));
      }
    }
  }
  if (filled != std::array{first.bytes(), second.bytes()}) return WrongSize();
  return check(bytes.ByteCount() == size && message.ParseFromString(rest));
}

}  // namespace attnd::client
