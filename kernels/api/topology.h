// A device as the scheduler sees it: groups of workers, each group behind one cache.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace attnd {

struct CacheDomain {
  int32_t workers = 1;  // Threads, multiprocessors or compute units.
  int64_t cache_bytes = 0;
};

struct Topology {
  std::string domain_kind;  // What the hardware calls a domain: "XCD", "CMG", "L3", "L2".
  std::vector<CacheDomain> domains;

  int32_t workers() const {
    int32_t total = 0;
    for (const CacheDomain& domain : domains) total += domain.workers;
    return total;
  }
};

}  // namespace attnd
