// The names that enumerations have on the command line and in output.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/strings/str_cat.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd::cli {

enum class Transport : uint8_t { kInline, kHostRegion, kGpuRegion };

const std::map<std::string, v1::DataType>& DataTypes();
const std::map<std::string, v1::DataType>& StoredTypes();
const std::map<std::string, Transport>& Transports();
const std::map<std::string, v1::Mapping>& Mappings();
const std::map<std::string, v1::Precision>& Precisions();
const std::map<std::string, v1::Stationary>& Orders();

template <typename T>
std::string NameOf(const std::map<std::string, T>& names, T value) {
  for (const auto& [name, named] : names) {
    if (named == value) return name;
  }
  return absl::StrCat(static_cast<int>(value));
}

}  // namespace attnd::cli
