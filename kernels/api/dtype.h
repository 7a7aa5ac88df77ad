// Element types of tensors.
#pragma once

#include <cstdint>
#include <string_view>

namespace attnd {

// The last two are for caches only. fp8 is OCP e4m3.
enum class DType : uint8_t { kF32, kF16, kBF16, kFp8, kInt8 };

constexpr bool IsQuantized(DType type) { return type == DType::kFp8 || type == DType::kInt8; }

constexpr int SizeOf(DType type) { return type == DType::kF32 ? 4 : (IsQuantized(type) ? 1 : 2); }

constexpr std::string_view NameOf(DType type) {
  switch (type) {
    case DType::kF32:
      return "f32";
    case DType::kF16:
      return "f16";
    case DType::kBF16:
      return "bf16";
    case DType::kFp8:
      return "fp8";
    case DType::kInt8:
      return "int8";
  }
  return "";
}

}  // namespace attnd
