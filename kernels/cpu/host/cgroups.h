// Finds the control groups that limit this process.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace attnd::cpu {

// The folders of the process's cgroup and its ancestors, in v2 and in v1's hierarchy for
// `controller`. Some may not exist. `root` is where /proc and /sys lie.
std::vector<std::filesystem::path> CgroupFolders(const std::string& controller,
                                                 const std::filesystem::path& root);

}  // namespace attnd::cpu
