// Parses a request without copying the data of its large tensors.
#pragma once

#include <span>

#include <google/protobuf/message.h>

#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd::rpc {

// Smaller data is copied.
inline constexpr int64_t kLeastBorrowedBytes = 32 << 10;

// As Parse, but the large tensors that a device reads go on borrowing from `bytes`. Returns how
// many bytes they borrow. The wire puts data at any address. With `align`, it is moved within
// `bytes` to one that suits its elements.
absl::StatusOr<int64_t> ParseBorrowing(std::span<char> bytes, bool align,
                                       google::protobuf::Message& message);

// A tensor's data, borrowed or its own. Use it in place of Tensor::data for any request.
absl::string_view DataOf(const v1::Tensor& tensor);

}  // namespace attnd::rpc
