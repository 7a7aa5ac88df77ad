#include "server/scheduler/models/presets.h"

#include <vector>

namespace attnd::scheduler {
namespace {

Topology Uniform(const char* kind, int domains, int32_t workers, int64_t cache_mib) {
  return {kind, std::vector(domains, CacheDomain{workers, cache_mib << 20})};
}

Topology WithOwnMemory(Topology topology) {
  int32_t home = 0;
  for (CacheDomain& domain : topology.domains) domain.home = home++;
  return topology;
}

}  // namespace

std::span<const Preset> Presets() {
  static const std::vector<Preset> presets = {
      {"mi300x", Uniform("XCD", 8, 38, 4), {.rows = 128, .keys = 64, .row_step = 128}},
      {"h100", Uniform("L2", 1, 132, 50), {.rows = 128, .keys = 128, .row_step = 128}},
      {"b200", Uniform("L2", 1, 148, 126), {.rows = 256, .keys = 128, .row_step = 256}},
      {"a64fx", WithOwnMemory(Uniform("CMG", 4, 12, 8)), {.rows = 96, .keys = 64, .row_step = 6}},
  };
  return presets;
}

}  // namespace attnd::scheduler
