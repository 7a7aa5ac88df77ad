#include "attnd/tensor.h"

#include <algorithm>
#include <optional>

#include "kernels/api/elements.h"

namespace attnd::client {
namespace {

std::optional<DType> FloatType(v1::DataType dtype) {
  if (dtype == v1::DATA_TYPE_F32) return DType::kF32;
  if (dtype == v1::DATA_TYPE_F16) return DType::kF16;
  if (dtype == v1::DATA_TYPE_BF16) return DType::kBF16;
  if (dtype == v1::DATA_TYPE_FP8) return DType::kFp8;
  return dtype == v1::DATA_TYPE_INT8 ? std::optional(DType::kInt8) : std::nullopt;
}

template <typename T>
std::string StoredBytes(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace

int ElementSize(v1::DataType dtype) {
  if (const std::optional<DType> type = FloatType(dtype)) return SizeOf(*type);
  if (dtype == v1::DATA_TYPE_BOOL) return 1;
  return dtype == v1::DATA_TYPE_I64 ? 8 : dtype == v1::DATA_TYPE_I32 ? 4 : 0;
}

v1::Tensor MakeTensor(v1::DataType dtype, const std::vector<int64_t>& shape, std::string data) {
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  tensor.set_data(std::move(data));
  return tensor;
}

v1::Tensor FromFloats(v1::DataType dtype, const std::vector<int64_t>& shape,
                      std::span<const float> values) {
  const std::optional<DType> type = FloatType(dtype);
  std::string data(type ? values.size() * SizeOf(*type) : 0, 0);
  for (size_t i = 0; type && i < values.size(); ++i) StoreElement(*type, data.data(), i, values[i]);
  return MakeTensor(dtype, shape, std::move(data));
}

v1::Tensor FromInts(const std::vector<int64_t>& shape, std::span<const int32_t> values) {
  return MakeTensor(v1::DATA_TYPE_I32, shape, StoredBytes(values));
}

v1::Tensor FromInts(const std::vector<int64_t>& shape, std::span<const int64_t> values) {
  return MakeTensor(v1::DATA_TYPE_I64, shape, StoredBytes(values));
}

std::vector<float> ToFloats(const v1::Tensor& tensor, size_t first, size_t count) {
  const std::optional<DType> type = FloatType(tensor.dtype());
  const int width = tensor.dtype() == v1::DATA_TYPE_BOOL ? 0 : ElementSize(tensor.dtype());
  const size_t size = width == 0 ? 0 : tensor.data().size() / width;
  std::vector<float> values(first < size ? std::min(count, size - first) : 0);
  const void* const data = tensor.data().data();
  for (size_t i = first; i < first + values.size(); ++i) {
    values[i - first] = type         ? LoadElement(*type, data, i)
                        : width == 4 ? static_cast<const int32_t*>(data)[i]
                                     : static_cast<const int64_t*>(data)[i];
  }
  return values;
}

bool IsWellFormed(const v1::Tensor& tensor, int rank) {
  int64_t bytes = ElementSize(tensor.dtype());
  if (bytes == 0 || tensor.shape_size() != rank) return false;
  for (const int64_t size : tensor.shape()) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return false;
  }
  return bytes == std::ssize(tensor.data());
}

}  // namespace attnd::client
