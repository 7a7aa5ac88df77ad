// Everything that outlives a call, by handle: leases, and the pools, sequences, weights and
// regions that they own.
#pragma once

#include "server/store/lease_store.h"
#include "server/store/pool_store.h"
#include "server/store/region_store.h"
#include "server/store/weight_store.h"

namespace attnd::store {

struct StoreStats {
  int64_t leases = 0;
  int64_t regions = 0;
  std::vector<std::shared_ptr<Pool>> pools;
  absl::flat_hash_map<std::string, int64_t> weights;  // By device.
};

// It and its parts are thread-safe. Methods that find state renew its leases, and give "cache lost"
// for a handle that they do not know or that is not the caller's. Those that free state ignore such
// a handle.
class Store {
 public:
  // The first two are as for Quotas.
  Store(int64_t host_memory, int64_t kept_on_host, const HandleLimits& handle_limits = {});

  Quotas& quotas() { return quotas_; }
  LeaseStore& leases() { return leases_; }
  PoolStore& pools() { return pools_; }
  WeightStore& weights() { return weights_; }
  RegionStore& regions() { return regions_; }
  const HandleLimits& handle_limits() const { return registry_.limits; }

  // One thread, on which device memory is freed and regions are unmapped. Memory is allocated there
  // too, to find the room that earlier calls have given up.
  TaskQueue& housekeeper() { return housekeeper_; }

  // From now on there are no new leases, pools or root sequences.
  void BeginDraining();
  bool draining() const { return registry_.draining; }
  // Whether it has state that a client can still compute with: a sequence, a caller's pool or a
  // finished weight.
  bool InUse();
  StoreStats Stats();

 private:
  Quotas quotas_;
  TaskQueue housekeeper_{1};  // Ends after the state below, and before the quotas.
  Registry registry_;
  LeaseStore leases_{registry_};
  PoolStore pools_{registry_};
  WeightStore weights_{registry_};
  RegionStore regions_{registry_};
};

}  // namespace attnd::store
