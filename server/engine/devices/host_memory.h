// The memory that this process may use.
#pragma once

#include <cstdint>
#include <filesystem>

namespace attnd::engine {

// The least of the machine's memory and the limits of the process's cgroup (v1 or v2) and its
// ancestors. `root` is where /proc and /sys lie.
int64_t HostMemoryLimit(const std::filesystem::path& root = "/");

// What the process holds now.
int64_t ResidentBytes();

}  // namespace attnd::engine
