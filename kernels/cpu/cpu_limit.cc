#include "kernels/cpu/cpu_limit.h"

#include <fstream>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"

namespace attnd::cpu {
namespace {

namespace fs = std::filesystem;

// Without a limit, v2 says "max" and v1 says -1.
std::optional<double> QuotaOf(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) return quota / period;
  return std::nullopt;
}

}  // namespace

std::optional<double> CgroupCpuLimit(const fs::path& root) {
  std::optional<double> limit;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // hierarchy:controllers:path, where v2 names no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::set<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (!fields[1].empty() && !controllers.contains("cpu")) continue;
    // A container may have its own group mounted as the root, so the walk always ends there.
    const fs::path mount = root / "sys/fs/cgroup" / (fields[1].empty() ? "" : "cpu");
    for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      const std::optional<double> quota = QuotaOf(mount / group);
      if (quota && (!limit || *quota < *limit)) limit = quota;
      if (group.empty()) break;
    }
  }
  return limit;
}

}  // namespace attnd::cpu
