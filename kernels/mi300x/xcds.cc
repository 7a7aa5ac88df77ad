#include "kernels/mi300x/xcds.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/gpu/kernels/domains.h"

namespace attnd::mi300x {
namespace {

namespace fs = std::filesystem;

constexpr int32_t kComputeUnitsInXcd = 38;
constexpr int64_t kL2Bytes = int64_t{4} << 20;

// 0 if the driver does not say. A container may not read the nodes of devices that are not its own.
uint64_t XcdsByDriver(const fs::path& nodes, const PciAddress& address) {
  std::error_code error;
  for (fs::directory_iterator node(nodes, error), end; node != end; node.increment(error)) {
    std::ifstream file(node->path() / "properties");
    std::map<std::string, uint64_t> values;
    std::string name;
    for (uint64_t value = 0; file >> name >> value;) values[name] = value;
    const bool is_gpu = values["simd_count"] > 0;
    if (is_gpu && PciAddress::Of(values["domain"], values["location_id"]) == address) {
      return values["num_xcc"];
    }
  }
  return 0;
}

}  // namespace

Topology FindXcds(const fs::path& nodes, const PciAddress& address, int32_t compute_units) {
  const auto possible = [&](uint64_t xcds) {
    return xcds >= 1 && xcds <= gpu::kMaxDomains && compute_units % xcds == 0;
  };
  uint64_t xcds = XcdsByDriver(nodes, address);
  if (!possible(xcds) && compute_units % kComputeUnitsInXcd == 0) {
    xcds = compute_units / kComputeUnitsInXcd;
  }
  if (!possible(xcds)) xcds = 1;
  return {"XCD", std::vector(xcds, CacheDomain{compute_units / static_cast<int>(xcds), kL2Bytes})};
}

std::optional<std::string> CheckPlacement(std::span<const uint32_t> xcc_ids, int32_t xcds) {
  const std::span<const uint32_t> first = xcc_ids.first(xcds);
  const bool distinct = std::set(first.begin(), first.end()).size() == first.size();
  const auto stray = std::ranges::mismatch(xcc_ids.subspan(xcds), xcc_ids).in1;
  if (distinct && stray == xcc_ids.subspan(xcds).end()) return std::nullopt;
  const std::string found =
      distinct ? absl::StrCat("workgroup ", &*stray - xcc_ids.data(), " ran on XCC ", *stray,
                              " and not ", first[(&*stray - xcc_ids.data()) % xcds])
               : absl::StrCat("the first ", xcds, " ran on XCCs ", absl::StrJoin(first, ", "));
  return absl::StrCat("workgroups are not dealt in turn to ", xcds, " XCDs: ", found,
                      ". Results stay right, but heads will not keep to one L2");
}

}  // namespace attnd::mi300x
