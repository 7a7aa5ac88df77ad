#include "kernels/cpu/host/cpu_limit.h"

#include <fstream>

#include "kernels/cpu/host/cgroups.h"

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
  for (const fs::path& group : CgroupFolders("cpu", root)) {
    const std::optional<double> quota = QuotaOf(group);
    if (quota && (!limit || *quota < *limit)) limit = quota;
  }
  return limit;
}

}  // namespace attnd::cpu
