#include "server/engine/devices/host_memory.h"

#include <algorithm>
#include <fstream>

#include <unistd.h>

#include "kernels/cpu/host/cgroups.h"

namespace attnd::engine {

int64_t HostMemoryLimit(const std::filesystem::path& root) {
  int64_t limit = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  for (const std::filesystem::path& group : cpu::CgroupFolders("memory", root)) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      int64_t bytes = 0;  // "max" does not parse, and leaves the limit as it is.
      std::ifstream(group / file) >> bytes;
      if (bytes > 0) limit = std::min(limit, bytes);
    }
  }
  return limit;
}

int64_t ResidentBytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace attnd::engine
