// The server's enumerations and their values on the wire.
#pragma once

#include <array>
#include <optional>
#include <utility>

#include "attnd/v1/attnd.pb.h"
#include "kernels/api/problem.h"
#include "server/scheduler/scheduler.h"

namespace attnd::rpc {

inline constexpr std::array kDTypes = {std::pair{DType::kF32, v1::DATA_TYPE_F32},
                                       std::pair{DType::kF16, v1::DATA_TYPE_F16},
                                       std::pair{DType::kBF16, v1::DATA_TYPE_BF16}};

inline constexpr std::array kPrecisions = {std::pair{Precision::kExact, v1::PRECISION_EXACT},
                                           std::pair{Precision::kFp8, v1::PRECISION_FP8},
                                           std::pair{Precision::kInt8, v1::PRECISION_INT8}};

inline constexpr std::array kMappings = {
    std::pair{scheduler::Mapping::kAuto, v1::MAPPING_AUTO},
    std::pair{scheduler::Mapping::kBlockFirst, v1::MAPPING_BLOCK_FIRST},
    std::pair{scheduler::Mapping::kSwizzledBlockFirst, v1::MAPPING_SWIZZLED_BLOCK_FIRST},
    std::pair{scheduler::Mapping::kHeadFirst, v1::MAPPING_HEAD_FIRST},
    std::pair{scheduler::Mapping::kSwizzledHeadFirst, v1::MAPPING_SWIZZLED_HEAD_FIRST}};

template <typename Plain, typename Wire, size_t N>
std::optional<Plain> FromWire(const std::array<std::pair<Plain, Wire>, N>& table, Wire value) {
  for (const auto& [plain, wire] : table) {
    if (wire == value) return plain;
  }
  return std::nullopt;
}

template <typename Plain, typename Wire, size_t N>
Wire ToWire(const std::array<std::pair<Plain, Wire>, N>& table, Plain value) {
  for (const auto& [plain, wire] : table) {
    if (plain == value) return wire;
  }
  return {};
}

}  // namespace attnd::rpc
