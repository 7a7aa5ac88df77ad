#include "server/engine/state_metrics.h"

namespace attnd::engine {

telemetry::StateRecord DescribeState(store::Store& store) {
  store::StoreStats stats = store.Stats();
  telemetry::StateRecord state{.leases = stats.leases, .regions = stats.regions};
  for (const store::DeviceQuota& target : store.quotas().devices()) {
    telemetry::DeviceRecord record{.device = target.info.name,
                                   .pool_bytes = target.pool_bytes.used(),
                                   .pool_limit_bytes = target.pool_bytes.limit(),
                                   .weights = stats.weights[target.info.name],
                                   .weight_bytes = target.weight_bytes.used(),
                                   .weight_limit_bytes = target.weight_bytes.limit()};
    for (const auto& pool : stats.pools) {
      if (pool->spec.device != target.info.name) continue;
      const store::PoolUse use = store::UseOf(*pool);
      ++record.pools;
      record.sequences += use.sequences;
      for (size_t group = 0; group < use.free_pages.size(); ++group) {
        record.pages += pool->spec.groups[group].pages;
        record.used_pages += pool->spec.groups[group].pages - use.free_pages[group];
      }
    }
    state.devices.push_back(std::move(record));
  }
  return state;
}

}  // namespace attnd::engine
