#include "server/store/registry.h"

#include "absl/random/random.h"
#include "server/store/kv/sequences.h"

namespace attnd::store {

Handle RandomHandle() {
  thread_local absl::BitGen random;
  return absl::Uniform<Handle>(random, 1U, Handle{1} << 53);
}

absl::Status CountLimit::Check(size_t held, size_t added) const {
  if (static_cast<int64_t>(held + added) <= most) return absl::OkStatus();
  return PastLimit(most, unit, static_cast<int64_t>(held), static_cast<int64_t>(added));
}

absl::StatusOr<std::vector<Handle>> Registry::Recall(const Request& request) {
  const std::lock_guard lock(mutex);
  ATTND_ASSIGN(const auto tenant, FindOrLost(tenants, request.caller, "lease", request.lease));
  tenant->lease->Renew();
  return tenant->requests.Find(request);
}

absl::Status Registry::CheckNotDraining() const {
  if (!draining) return absl::OkStatus();
  return ShuttingDown("the server is shutting down, and takes no new lease, pool or root sequence");
}

void Registry::Evict(std::unique_lock<std::mutex> lock, const std::vector<Handle>& ended_leases,
                     HandleTable<Pool>::Objects ended_pools) {
  // These are destroyed once the mutex is free.
  std::vector<std::shared_ptr<Tenant>> ended_tenants;
  HandleTable<Region>::Objects ended_regions;
  HandleTable<StoredWeight>::Objects ended_weights;
  Sequences ended_sequences;
  for (const Handle handle : ended_leases) {
    const Lease* const lease =
        ended_tenants.emplace_back(tenants.extract(handle).mapped())->lease.get();
    regions.TakeAllOf(lease, ended_regions);
    weights.TakeAllOf(lease, ended_weights);
    pools.TakeAllOf(lease, ended_pools);
    sequences.TakeAllOf(lease, ended_sequences);
  }
  for (const auto& pool : ended_pools) sequences.TakeAllOf(pool.get(), ended_sequences);
  lock.unlock();

  for (const auto& pool : ended_pools) {
    const std::lock_guard pool_lock(pool->mutex);
    pool->memory = nullptr;
  }
  Release(ended_sequences);
}

}  // namespace attnd::store
