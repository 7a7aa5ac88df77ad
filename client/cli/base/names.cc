#include "client/cli/base/names.h"

namespace attnd::cli {

const std::map<std::string, v1::DataType>& DataTypes() {
  static const std::map<std::string, v1::DataType> names = {
      {"f32", v1::DATA_TYPE_F32}, {"f16", v1::DATA_TYPE_F16}, {"bf16", v1::DATA_TYPE_BF16}};
  return names;
}

const std::map<std::string, v1::DataType>& StoredTypes() {
  static const auto names = [] {
    std::map<std::string, v1::DataType> all = DataTypes();
    all.insert({{"fp8", v1::DATA_TYPE_FP8}, {"int8", v1::DATA_TYPE_INT8}});
    return all;
  }();
  return names;
}

const std::map<std::string, Transport>& Transports() {
  static const std::map<std::string, Transport> names = {{"inline", Transport::kInline},
                                                         {"host-region", Transport::kHostRegion},
                                                         {"gpu-region", Transport::kGpuRegion}};
  return names;
}

const std::map<std::string, v1::Mapping>& Mappings() {
  static const std::map<std::string, v1::Mapping> names = {
      {"auto", v1::MAPPING_AUTO},
      {"block-first", v1::MAPPING_BLOCK_FIRST},
      {"swizzled-block-first", v1::MAPPING_SWIZZLED_BLOCK_FIRST},
      {"head-first", v1::MAPPING_HEAD_FIRST},
      {"swizzled-head-first", v1::MAPPING_SWIZZLED_HEAD_FIRST}};
  return names;
}

const std::map<std::string, v1::Precision>& Precisions() {
  static const std::map<std::string, v1::Precision> names = {
      {"exact", v1::PRECISION_EXACT}, {"fp8", v1::PRECISION_FP8}, {"int8", v1::PRECISION_INT8}};
  return names;
}

const std::map<std::string, v1::Stationary>& Orders() {
  static const std::map<std::string, v1::Stationary> names = {{"auto", v1::STATIONARY_AUTO},
                                                              {"input", v1::STATIONARY_INPUT},
                                                              {"weight", v1::STATIONARY_WEIGHT}};
  return names;
}

}  // namespace attnd::cli
