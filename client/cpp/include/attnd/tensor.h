// Making and reading attnd.v1.Tensor messages.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "attnd/v1/attnd.pb.h"

namespace attnd::client {

// Bytes in one element, or 0 for a type that this release does not know.
int ElementSize(v1::DataType dtype);

// Takes elements that are already in `dtype`.
v1::Tensor MakeTensor(v1::DataType dtype, const std::vector<int64_t>& shape, std::string data);

// Rounds `values` to the nearest in `dtype`, which is f32, f16, bf16, fp8 or int8. The last two
// saturate, as a pool does.
v1::Tensor FromFloats(v1::DataType dtype, const std::vector<int64_t>& shape,
                      std::span<const float> values);

// A block table or slots, in i32 or i64.
v1::Tensor FromInts(const std::vector<int64_t>& shape, std::span<const int32_t> values);
v1::Tensor FromInts(const std::vector<int64_t>& shape, std::span<const int64_t> values);

// The values of an inline tensor of any type but bool: all, or at most `count` from `first` on.
std::vector<float> ToFloats(const v1::Tensor& tensor, size_t first = 0, size_t count = SIZE_MAX);

// Whether `tensor` has `rank` dimensions, and exactly the data that its type and shape call for.
bool IsWellFormed(const v1::Tensor& tensor, int rank);

}  // namespace attnd::client
