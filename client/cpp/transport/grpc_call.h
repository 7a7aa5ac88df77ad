// What unary calls and streams share of gRPC: messages that are not copied.
#pragma once

#include <climits>
#include <string_view>
#include <vector>

#include <grpcpp/support/byte_buffer.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "attnd/raw_stream.h"

namespace attnd::client {

inline constexpr char kService[] = "/attnd.v1.Attnd/";

inline absl::Status Stopped() {
  return absl::CancelledError("the call was cancelled by its caller");
}

inline absl::Status Borrow(Pieces pieces, grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  slices.reserve(pieces.size());
  for (const std::string_view piece : pieces) {
    if (!piece.empty()) slices.emplace_back(piece.data(), piece.size(), grpc::Slice::STATIC_SLICE);
  }
  grpc::ByteBuffer(slices.data(), slices.size()).Swap(&buffer);
  if (buffer.Length() <= INT_MAX) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the request has ", buffer.Length(), " bytes, but a message ends at 2 GiB"));
}

// A received message, in the memory that gRPC read it into.
class Received {
 public:
  Pieces Take(grpc::ByteBuffer& buffer) {
    slices_.clear();
    pieces_.clear();
    if (buffer.Dump(&slices_).ok()) {
      for (const grpc::Slice& slice : slices_) {
        pieces_.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
      }
    }
    buffer.Clear();
    return pieces_;
  }

 private:
  std::vector<grpc::Slice> slices_;
  std::vector<std::string_view> pieces_;
};

}  // namespace attnd::client
