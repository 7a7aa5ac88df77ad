#include "client/cpp/transport/wire.h"

#include <google/protobuf/io/zero_copy_stream_impl.h>

namespace attnd::client {
namespace {

// What comes before the `size` bytes of a field that has a length.
std::string Prefix(int number, size_t size) {
  constexpr int kHasLength = 2;
  std::string bytes;
  for (uint64_t value : {static_cast<uint64_t>(number << 3 | kHasLength), uint64_t{size}}) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
  }
  return bytes;
}

}  // namespace

void Encoder::Keep(std::string bytes) { pieces_.push_back(kept_.emplace_back(std::move(bytes))); }

void Encoder::AddFields(const Message& message) { Keep(message.SerializeAsString()); }

void Encoder::AddField(int number, const Message& value) {
  std::string bytes = value.SerializeAsString();
  Keep(Prefix(number, bytes.size()));
  Keep(std::move(bytes));
}

void Encoder::AddTensor(int number, const v1::Tensor& header, std::string_view data) {
  const std::string start =
      header.SerializeAsString() + Prefix(v1::Tensor::kDataFieldNumber, data.size());
  Keep(Prefix(number, start.size() + data.size()) + start);
  pieces_.push_back(data);
}

void Encoder::AddBytes(int number, std::string_view data) {
  Keep(Prefix(number, data.size()));
  pieces_.push_back(data);
}

void Encoder::AddNested(int number, absl::FunctionRef<void()> add) {
  const size_t prefix = pieces_.size();
  pieces_.emplace_back();
  add();
  size_t size = 0;
  for (const std::string_view piece : pieces().subspan(prefix)) size += piece.size();
  pieces_[prefix] = kept_.emplace_back(Prefix(number, size));
}

v1::Tensor HeaderOf(const v1::Tensor& tensor) {
  v1::Tensor header;
  header.set_dtype(tensor.dtype());
  *header.mutable_shape() = tensor.shape();
  return header;
}

absl::Status Decode(Pieces pieces, Message& message) {
  namespace io = google::protobuf::io;
  std::deque<io::ArrayInputStream> streams;
  std::vector<io::ZeroCopyInputStream*> pointers;
  int64_t size = 0;
  for (const std::string_view piece : pieces) {
    pointers.push_back(&streams.emplace_back(piece.data(), static_cast<int>(piece.size())));
    size += std::ssize(piece);
  }
  io::ConcatenatingInputStream whole(pointers.data(), static_cast<int>(pointers.size()));
  // Knowing the size lets protobuf allocate a tensor's data at once.
  if (message.ParseFromBoundedZeroCopyStream(&whole, static_cast<int>(size)))
    return absl::OkStatus();
  return absl::InternalError("the server's answer is not a " + std::string(message.GetTypeName()));
}

}  // namespace attnd::client
