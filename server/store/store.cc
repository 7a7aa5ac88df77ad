#include "server/store/store.h"

#include <algorithm>

namespace attnd::store {

Store::Store(int64_t host_memory, int64_t kept_on_host, const HandleLimits& handle_limits)
    : quotas_(host_memory, kept_on_host), registry_{handle_limits, quotas_, housekeeper_} {}

void Store::BeginDraining() {
  const std::lock_guard lock(registry_.mutex);
  registry_.draining = true;
}

bool Store::InUse() {
  const std::lock_guard lock(registry_.mutex);
  return !registry_.sequences.all().empty() ||
         std::ranges::any_of(registry_.pools.all(),
                             [](const auto& each) { return !each.second->spec.server_pages; }) ||
         std::ranges::any_of(registry_.weights.all(),
                             [](const auto& each) { return each.second->finished(); });
}

StoreStats Store::Stats() {
  const std::lock_guard lock(registry_.mutex);
  StoreStats stats{.leases = std::ssize(registry_.tenants),
                   .regions = std::ssize(registry_.regions.all())};
  for (const auto& [handle, pool] : registry_.pools.all()) stats.pools.push_back(pool);
  for (const auto& [handle, weight] : registry_.weights.all()) ++stats.weights[weight->spec.device];
  return stats;
}

}  // namespace attnd::store
