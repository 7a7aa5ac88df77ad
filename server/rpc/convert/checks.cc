#include "server/rpc/convert/checks.h"

#include "kernels/base/status_macros.h"
#include "server/rpc/convert/borrowed_tensors.h"

namespace attnd::rpc {
namespace {

std::string Range(int64_t low, int64_t high) {
  return low == high ? absl::StrCat(low) : absl::StrCat(low, " to ", high);
}

}  // namespace

std::string Field::str() const {
  if (parent_ == nullptr) return std::string(name_);
  return name_.empty() ? absl::StrCat(parent_->str(), "[", index_, "]")
                       : absl::StrCat(parent_->str(), ".", std::string(name_));
}

absl::Status OutOfRange(const std::string& field, int64_t value, int64_t low, int64_t high) {
  return Invalid(field, " is ", value, ", but must be ", Range(low, high));
}

absl::Status CheckCount(const Field& field, int64_t count, int64_t low, int64_t high) {
  if (count >= low && count <= high) return absl::OkStatus();
  return Invalid(field.str(), " has ", count, " entries, but must have ", Range(low, high));
}

absl::Status CheckAligned(const Field& field, int64_t offset) {
  constexpr int64_t kAlignment = 16;
  if (offset % kAlignment == 0) return absl::OkStatus();
  return Invalid(field.str(), " is ", offset, ", but must be a multiple of ", kAlignment);
}

absl::Status CheckElements(const Field& field, absl::Span<const int64_t> shape) {
  double elements = 1;  // It cannot overflow, and is exact up to the limit.
  for (const int64_t size : shape) elements *= static_cast<double>(size);
  if (elements <= static_cast<double>(kMaxElements)) return absl::OkStatus();
  return Invalid(field.str(), " has shape [", absl::StrJoin(shape, ", "),
                 "], but a tensor has at most ", kMaxElements, " elements");
}

absl::Status CheckShape(const Field& field, const v1::Tensor& tensor, int element_bytes,
                        absl::Span<const Dimension> dimensions) {
  if (tensor.shape_size() != std::ssize(dimensions)) {
    const auto name = [](std::string* out, const Dimension& dimension) { *out += dimension.name; };
    return Invalid(field.str(), ".shape has ", tensor.shape_size(), " dimensions, but must be [",
                   absl::StrJoin(dimensions, ", ", name), "]");
  }
  uint64_t elements = 1;  // It wraps only if they are too many, or if a later size is 0.
  int index = 0;
  for (const auto& [name, low, high] : dimensions) {
    const int64_t size = tensor.shape(index);
    if (size < low || size > high) {
      return OutOfRange(absl::StrCat(field.str(), ".shape[", index, "] (", name, ")"), size, low,
                        high);
    }
    elements *= size;
    ++index;
  }
  ATTND_TRY(CheckElements(field, tensor.shape()));
  const int64_t bytes = static_cast<int64_t>(elements) * element_bytes;
  const int64_t given = tensor.has_slice() ? tensor.slice().size() : std::ssize(DataOf(tensor));
  if (given == bytes) return absl::OkStatus();
  return Invalid(field.str(), tensor.has_slice() ? ".slice" : ".data", " has ", given,
                 " bytes, but shape [", absl::StrJoin(tensor.shape(), ", "), "] needs ", bytes);
}

absl::Status CheckType(const Field& field, const v1::Tensor& tensor, v1::DataType dtype,
                       const char* whose) {
  if (tensor.dtype() == dtype) return absl::OkStatus();
  return Invalid(field.str(), ".dtype is ", EnumName(tensor.dtype()), ", but ", whose, " is ",
                 EnumName(dtype));
}

}  // namespace attnd::rpc
