#include "attnd/tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>

#include <fp16.h>

namespace attnd::client {
namespace {

uint16_t ToBf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

float FromBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// e4m3 has eight steps to a binade, and those of its lowest, 2^-6, go on down to zero.
uint8_t ToFp8(float value) {
  if (std::isnan(value)) return 0x7f;
  const float size = std::min(std::abs(value), 448.0F);
  const int binade = std::ilogb(std::max(size, 0x1p-6F));
  const auto steps = static_cast<int>(std::rint(std::ldexp(size, 3 - binade)));
  return (std::signbit(value) ? 0x80 : 0) | ((binade + 6) * 8 + steps);
}

float FromFp8(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return NAN;
  const int exponent = (bits >> 3) & 15;
  const int steps = (bits & 7) + (exponent > 0 ? 8 : 0);
  const float size = std::ldexp(static_cast<float>(steps), std::max(exponent, 1) - 10);
  return (bits & 0x80) != 0 ? -size : size;
}

int8_t ToInt8(float value) {
  if (std::isnan(value)) return 0;
  return static_cast<int8_t>(std::rint(std::clamp(value, -128.0F, 127.0F)));
}

template <typename T>
std::string BytesOf(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <auto kRound>
std::string Store(std::span<const float> values) {
  constexpr size_t kSize = sizeof(kRound(0));
  std::string data(values.size() * kSize, 0);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto element = kRound(values[i]);
    std::memcpy(&data[i * kSize], &element, kSize);
  }
  return data;
}

template <typename Stored, typename Widen = std::identity>
std::vector<float> Load(const std::string& data, size_t first, size_t count, Widen widen = {}) {
  const size_t size = data.size() / sizeof(Stored);
  std::vector<float> values(first < size ? std::min(count, size - first) : 0);
  for (size_t i = 0; i < values.size(); ++i) {
    Stored element{};
    std::memcpy(&element, &data[(first + i) * sizeof(Stored)], sizeof(Stored));
    values[i] = static_cast<float>(widen(element));
  }
  return values;
}

}  // namespace

int ElementSize(v1::DataType dtype) {
  switch (dtype) {
    case v1::DATA_TYPE_I64:
      return 8;
    case v1::DATA_TYPE_F32:
    case v1::DATA_TYPE_I32:
      return 4;
    case v1::DATA_TYPE_F16:
    case v1::DATA_TYPE_BF16:
      return 2;
    case v1::DATA_TYPE_BOOL:
    case v1::DATA_TYPE_FP8:
    case v1::DATA_TYPE_INT8:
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
  switch (dtype) {
    case v1::DATA_TYPE_F32:
      return MakeTensor(dtype, shape, BytesOf(values));
    case v1::DATA_TYPE_F16:
      return MakeTensor(dtype, shape, Store<fp16_ieee_from_fp32_value>(values));
    case v1::DATA_TYPE_BF16:
      return MakeTensor(dtype, shape, Store<ToBf16>(values));
    case v1::DATA_TYPE_FP8:
      return MakeTensor(dtype, shape, Store<ToFp8>(values));
    case v1::DATA_TYPE_INT8:
      return MakeTensor(dtype, shape, Store<ToInt8>(values));
    default:
      return MakeTensor(dtype, shape, "");
  }
}

v1::Tensor FromInts(const std::vector<int64_t>& shape, std::span<const int32_t> values) {
  return MakeTensor(v1::DATA_TYPE_I32, shape, BytesOf(values));
}

v1::Tensor FromInts(const std::vector<int64_t>& shape, std::span<const int64_t> values) {
  return MakeTensor(v1::DATA_TYPE_I64, shape, BytesOf(values));
}

std::vector<float> ToFloats(const v1::Tensor& tensor, size_t first, size_t count) {
  const std::string& data = tensor.data();
  switch (tensor.dtype()) {
    case v1::DATA_TYPE_F32:
      return Load<float>(data, first, count);
    case v1::DATA_TYPE_F16:
      return Load<uint16_t>(data, first, count, fp16_ieee_to_fp32_value);
    case v1::DATA_TYPE_BF16:
      return Load<uint16_t>(data, first, count, FromBf16);
    case v1::DATA_TYPE_FP8:
      return Load<uint8_t>(data, first, count, FromFp8);
    case v1::DATA_TYPE_INT8:
      return Load<int8_t>(data, first, count);
    case v1::DATA_TYPE_I32:
      return Load<int32_t>(data, first, count);
    case v1::DATA_TYPE_I64:
      return Load<int64_t>(data, first, count);
    default:
      return {};
  }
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
