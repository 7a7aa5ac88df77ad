#include "attnd/tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include <fp16.h>

namespace attnd::client {
namespace {

uint16_t ToBf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

}  // namespace

int ElementSize(v1::DataType dtype) {
  switch (dtype) {
    case v1::DATA_TYPE_F32:
      return 4;
    case v1::DATA_TYPE_F16:
    case v1::DATA_TYPE_BF16:
      return 2;
    case v1::DATA_TYPE_BOOL:
      return 1;
    default:
      return 0;
  }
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
  if (dtype == v1::DATA_TYPE_F32) {
    return MakeTensor(dtype, shape,
                      {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  }
  std::string data(values.size() * sizeof(uint16_t), 0);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t bits =
        dtype == v1::DATA_TYPE_F16 ? fp16_ieee_from_fp32_value(values[i]) : ToBf16(values[i]);
    std::memcpy(&data[i * sizeof(bits)], &bits, sizeof(bits));
  }
  return MakeTensor(dtype, shape, std::move(data));
}

std::vector<float> ToFloats(const v1::Tensor& tensor, size_t first, size_t count) {
  const size_t size = ElementSize(tensor.dtype());
  if (size < 2 || first >= tensor.data().size() / size) return {};
  std::vector<float> values(std::min(count, tensor.data().size() / size - first));
  const char* data = tensor.data().data() + first * size;
  if (tensor.dtype() == v1::DATA_TYPE_F32) {
    std::memcpy(values.data(), data, values.size() * size);
    return values;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, data + i * size, sizeof(bits));
    values[i] = tensor.dtype() == v1::DATA_TYPE_F16 ? fp16_ieee_to_fp32_value(bits)
                                                    : std::bit_cast<float>(uint32_t{bits} << 16);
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
