// The CPU limit that control groups put on this process.
#pragma once

#include <filesystem>
#include <optional>

namespace attnd::cpu {

// The tightest quota, in CPUs, of the process's cgroup (v1 or v2) and its ancestors. Empty when
// there is none. `root` is where /proc and /sys lie.
std::optional<double> CgroupCpuLimit(const std::filesystem::path& root = "/");

}  // namespace attnd::cpu
