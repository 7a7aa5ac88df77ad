// The server's enumerations and their values on the wire.
#pragma once

#include <array>
#include <optional>
#include <utility>

#include "attnd/v1/attnd.pb.h"
#include "kernels/api/problem.h"
#include "kernels/api/projection.h"
#include "server/scheduler/attention/scheduler.h"

namespace attnd::rpc {

inline constexpr std::array kDTypes = {std::pair{DType::kF32, v1::DATA_TYPE_F32},
                                       std::pair{DType::kF16, v1::DATA_TYPE_F16},
                                       std::pair{DType::kBF16, v1::DATA_TYPE_BF16}};

inline constexpr std::array kPoolDTypes = {kDTypes[0], kDTypes[1], kDTypes[2],
                                           std::pair{DType::kFp8, v1::DATA_TYPE_FP8},
                                           std::pair{DType::kInt8, v1::DATA_TYPE_INT8}};

// With the size of an element.
inline constexpr std::array kIndexTypes = {std::pair{4, v1::DATA_TYPE_I32},
                                           std::pair{8, v1::DATA_TYPE_I64}};

// With whether the pages are the server's.
inline constexpr std::array kPageOwners = {std::pair{false, v1::PAGE_OWNER_CALLER},
                                           std::pair{true, v1::PAGE_OWNER_SERVER}};

inline constexpr std::array kPrecisions = {std::pair{Precision::kExact, v1::PRECISION_EXACT},
                                           std::pair{Precision::kFp8, v1::PRECISION_FP8},
                                           std::pair{Precision::kInt8, v1::PRECISION_INT8}};

inline constexpr std::array kMappings = {
    std::pair{scheduler::Mapping::kAuto, v1::MAPPING_AUTO},
    std::pair{scheduler::Mapping::kBlockFirst, v1::MAPPING_BLOCK_FIRST},
    std::pair{scheduler::Mapping::kSwizzledBlockFirst, v1::MAPPING_SWIZZLED_BLOCK_FIRST},
    std::pair{scheduler::Mapping::kHeadFirst, v1::MAPPING_HEAD_FIRST},
    std::pair{scheduler::Mapping::kSwizzledHeadFirst, v1::MAPPING_SWIZZLED_HEAD_FIRST}};

inline constexpr std::array kOrders = {
    std::pair{std::optional<Stationary>(), v1::STATIONARY_AUTO},
    std::pair{std::optional(Stationary::kInput), v1::STATIONARY_INPUT},
    std::pair{std::optional(Stationary::kWeight), v1::STATIONARY_WEIGHT}};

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
