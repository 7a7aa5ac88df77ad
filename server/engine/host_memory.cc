#include "server/engine/host_memory.h"

#include <algorithm>
#include <fstream>
#include <string>

#include <unistd.h>

namespace attnd::engine {

int64_t HostMemoryLimit(const std::filesystem::path& root) {
  int64_t limit = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    const bool v2 = controllers.empty();
    if (!v2 && controllers != "memory") continue;
    std::filesystem::path folder = root / "sys/fs/cgroup" / controllers;
    const auto lower = [&] {
      int64_t bytes = 0;  // "max" does not parse, and leaves the limit as it is.
      std::ifstream(folder / (v2 ? "memory.max" : "memory.limit_in_bytes")) >> bytes;
      if (bytes > 0) limit = std::min(limit, bytes);
    };
    lower();
    for (const auto& part : std::filesystem::path(path).relative_path()) {
      folder /= part;
      lower();
    }
  }
  return limit;
}

}  // namespace attnd::engine
