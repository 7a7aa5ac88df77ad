#include "client/cli/base/command.h"

#include <array>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "attnd/tensor.h"

namespace attnd::cli {

void Check(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsDeadlineExceeded(status)) {
    throw Failure("DEADLINE_EXCEEDED: the call took longer than --timeout");
  }
  throw Failure(absl::StatusCodeToString(status.code()), ": ", status.message());
}

double ProjectionShape::bytes() const {
  return static_cast<double>(tokens * (inputs + outputs) + inputs * outputs) *
         client::ElementSize(dtype);
}

v1::DataType Paging::StoredType(v1::DataType dtype) const {
  const v1::DataType stored = kv_dtype.value_or(dtype);
  if (stored == dtype || stored == v1::DATA_TYPE_FP8 || stored == v1::DATA_TYPE_INT8) return stored;
  throw Failure("--kv-dtype is ", NameOf(StoredTypes(), stored),
                ", but must be fp8, int8 or q's type, ", NameOf(DataTypes(), dtype));
}

client::Lease OpenLease(const Session& session) {
  return ValueOf(client::Lease::Open(session.client, absl::Seconds(10), session.call));
}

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

v1::ExplainPlanRequest ExplainRequestFor(const Shape& shape, const v1::Placement& placement) {
  auto request = RequestFor<v1::ExplainPlanRequest>(shape, placement);
  request.set_dtype(shape.dtype);
  request.set_q_heads(shape.heads);
  request.set_kv_heads(shape.kv_heads);
  request.set_key_dim(shape.head_dim);
  request.set_value_dim(shape.head_dim);
  return request;
}

v1::ExplainProjectionRequest ExplainRequestFor(const ProjectionShape& shape) {
  v1::ExplainProjectionRequest request;
  request.set_dtype(shape.dtype);
  request.set_tokens(shape.tokens);
  request.set_inputs(shape.inputs);
  request.set_outputs(shape.outputs);
  return request;
}

std::string FormatBytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return absl::StrFormat("%.4g %s", bytes, kUnits[unit]);
}

std::string FormatMicroseconds(double microseconds) {
  if (microseconds < 1e3) return absl::StrFormat("%.1f us", microseconds);
  if (microseconds < 1e6) return absl::StrFormat("%.2f ms", microseconds / 1e3);
  return absl::StrFormat("%.2f s", microseconds / 1e6);
}

std::string Describe(const Shape& shape) {
  return absl::StrFormat("batch %d, %d/%d heads, %d tokens, D = %d, %s%s", shape.batch, shape.heads,
                         shape.kv_heads, shape.seq, shape.head_dim,
                         NameOf(DataTypes(), shape.dtype), shape.causal ? ", causal" : "");
}

std::string Describe(const v1::Topology& topology) {
  int64_t workers = 0;
  double bytes = 0;
  for (const v1::CacheDomain& domain : topology.domains()) {
    workers += domain.workers();
    bytes += static_cast<double>(domain.cache_bytes());
  }
  return absl::StrFormat("%d workers on %d x %s of %s", workers, topology.domains_size(),
                         topology.domain_kind(), FormatBytes(bytes / topology.domains_size()));
}

nlohmann::ordered_json ToJson(const v1::Topology& topology) {
  auto domains = nlohmann::ordered_json::array();
  for (const v1::CacheDomain& domain : topology.domains()) {
    domains.push_back({{"workers", domain.workers()}, {"cache_bytes", domain.cache_bytes()}});
  }
  return {{"domain_kind", topology.domain_kind()}, {"domains", domains}};
}

std::string Describe(const ProjectionShape& shape) {
  return absl::StrFormat("%d tokens, %d to %d, %s", shape.tokens, shape.inputs, shape.outputs,
                         NameOf(DataTypes(), shape.dtype));
}

std::string Describe(const v1::ProjectionSchedule& schedule) {
  return absl::StrFormat("%s-stationary in blocks of %d %s, tiles of %d x %d",
                         NameOf(Orders(), schedule.stationary()), schedule.block(),
                         schedule.stationary() == v1::STATIONARY_INPUT ? "tokens" : "outputs",
                         schedule.tile_tokens(), schedule.tile_outputs());
}

nlohmann::ordered_json ToJson(const std::string& device, const v1::ProjectionSchedule& schedule) {
  return {{"device", device},
          {"kernel", schedule.kernel()},
          {"stationary", NameOf(Orders(), schedule.stationary())},
          {"tile_tokens", schedule.tile_tokens()},
          {"tile_outputs", schedule.tile_outputs()},
          {"block", schedule.block()}};
}

void PrintWritten(const std::string& path, const v1::Execution& execution) {
  absl::PrintF("wrote %s: %s on %s, %s, kernel %s\n", path, execution.kernel(), execution.device(),
               NameOf(Precisions(), execution.precision()),
               FormatMicroseconds(execution.kernel_us()));
}

}  // namespace attnd::cli
