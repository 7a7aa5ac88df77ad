#include "kernels/cpu/host/cgroups.h"

#include <fstream>
#include <set>

#include "absl/strings/str_split.h"

namespace attnd::cpu {

namespace fs = std::filesystem;

std::vector<fs::path> CgroupFolders(const std::string& controller, const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // hierarchy:controllers:path, where v2 names no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::set<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (!fields[1].empty() && !controllers.contains(controller)) continue;
    // A container may have its own group mounted as the root, so the walk always ends there.
    const fs::path mount = root / "sys/fs/cgroup" / (fields[1].empty() ? "" : controller);
    for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      folders.push_back(mount / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

}  // namespace attnd::cpu
