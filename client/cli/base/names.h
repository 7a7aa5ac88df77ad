// The names that enumerations have on the command line and in output.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd::cli {

enum class Transport : uint8_t { kInline, kHostRegion, kGpuRegion, kChannel, kUcx };

template <typename T>
using Named = std::pair<const char*, T>;

inline constexpr auto kDataTypes = std::to_array<Named<v1::DataType>>(
    {{"f32", v1::DATA_TYPE_F32}, {"f16", v1::DATA_TYPE_F16}, {"bf16", v1::DATA_TYPE_BF16}});
inline constexpr auto kStoredTypes =
    std::to_array<Named<v1::DataType>>({{"f32", v1::DATA_TYPE_F32},
                                        {"f16", v1::DATA_TYPE_F16},
                                        {"bf16", v1::DATA_TYPE_BF16},
                                        {"fp8", v1::DATA_TYPE_FP8},
                                        {"int8", v1::DATA_TYPE_INT8}});
inline constexpr auto kTransports =
    std::to_array<Named<Transport>>({{"inline", Transport::kInline},
                                     {"host-region", Transport::kHostRegion},
                                     {"gpu-region", Transport::kGpuRegion}});
inline constexpr auto kStepTransports =
    std::to_array<Named<Transport>>({kTransports[0],
                                     kTransports[1],
                                     kTransports[2],
                                     {"channel", Transport::kChannel},
                                     {"ucx", Transport::kUcx}});
inline constexpr auto kMappings =
    std::to_array<Named<v1::Mapping>>({{"auto", v1::MAPPING_AUTO},
                                       {"block-first", v1::MAPPING_BLOCK_FIRST},
                                       {"swizzled-block-first", v1::MAPPING_SWIZZLED_BLOCK_FIRST},
                                       {"head-first", v1::MAPPING_HEAD_FIRST},
                                       {"swizzled-head-first", v1::MAPPING_SWIZZLED_HEAD_FIRST}});
inline constexpr auto kPrecisions = std::to_array<Named<v1::Precision>>(
    {{"exact", v1::PRECISION_EXACT}, {"fp8", v1::PRECISION_FP8}, {"int8", v1::PRECISION_INT8}});
inline constexpr auto kOrders =
    std::to_array<Named<v1::Stationary>>({{"auto", v1::STATIONARY_AUTO},
                                          {"input", v1::STATIONARY_INPUT},
                                          {"weight", v1::STATIONARY_WEIGHT}});

// `names` holds pairs of a name and a value.
std::string NameOf(const auto& names, auto value) {
  for (const auto& [name, named] : names) {
    if (named == value) return name;
  }
  return absl::StrCat(static_cast<int>(value));
}

}  // namespace attnd::cli
