#include "client/cli/io/format.h"

#include <array>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "client/cli/base/names.h"

namespace attnd::cli {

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
