// Which lease owns each pool, sequence, weight and region. The stores of those kinds share it, so
// that a lease ends with all its state in one step.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/base/task_queue.h"
#include "server/store/kv/pool.h"
#include "server/store/leases/handle_table.h"
#include "server/store/leases/request_log.h"
#include "server/store/quotas.h"
#include "server/store/region.h"
#include "server/store/weight.h"

namespace attnd::store {

// The most of each kind, over all identities.
struct HandleLimits {
  int64_t leases = 1 << 14;
  int64_t pools = 1 << 12;
  int64_t sequences = 1 << 18;
  int64_t weights = 1 << 14;
  int64_t regions = 1 << 12;
};

struct CountLimit {
  absl::Status Check(size_t held, size_t added) const;

  int64_t most;
  const char* unit;  // As a quota's.
};

// 53 bits, so that every JSON reader keeps it whole.
Handle RandomHandle();

template <typename Map>
Handle DrawHandle(const Map& taken) {
  Handle handle = RandomHandle();
  while (taken.contains(handle)) handle = RandomHandle();
  return handle;
}

// Every handle that a client sends is looked up here, and another's is as good as missing.
template <typename Map>
auto FindOwn(const Map& map, const Identity& caller, Handle handle) {
  const auto found = map.find(handle);
  return found != map.end() && &found->second->lease->owner() == &caller ? found : map.end();
}

template <typename Map>
absl::StatusOr<typename Map::mapped_type> FindOrLost(const Map& map, const Identity& caller,
                                                     const char* kind, Handle handle) {
  const auto found = FindOwn(map, caller, handle);
  if (found == map.end()) return Lost(kind, handle);
  return found->second;
}

// Takes an object and renews its lease, or returns null.
template <typename T>
std::shared_ptr<T> TakeOwn(HandleTable<T>& table, const Identity& caller, Handle handle) {
  const auto found = FindOwn(table.all(), caller, handle);
  if (found == table.all().end()) return nullptr;
  found->second->lease->Renew();
  return table.Take(handle);
}

struct Registry {
  struct Tenant {
    std::shared_ptr<Lease> lease;
    RequestLog requests;
  };

  // What an earlier `request` made, or nothing if it is new. It locks the mutex.
  absl::StatusOr<std::vector<Handle>> Recall(const Request& request);
  absl::Status CheckNotDraining() const;

  // Draws handles for the objects and enters them in `table`, unless the request is a retry. Any
  // other request is refused unless it is `allowed`. It needs the mutex.
  template <typename T>
  absl::StatusOr<std::vector<Handle>> Enter(const Request& request, const CountLimit& limit,
                                            std::span<const std::shared_ptr<T>> objects,
                                            HandleTable<T>& table,
                                            const absl::Status& allowed = {});
  // Ends these leases and pools, with all that is theirs. It unlocks the mutex.
  void Evict(std::unique_lock<std::mutex> lock, const std::vector<Handle>& ended_leases,
             HandleTable<Pool>::Objects ended_pools);

  template <typename T>
  std::shared_ptr<T> FreedByHousekeeper(std::unique_ptr<T> object) {
    return {object.release(), [this](T* unused) { housekeeper.Post([unused] { delete unused; }); }};
  }

  const HandleLimits limits;
  Quotas& quotas;
  TaskQueue& housekeeper;

  std::mutex mutex;                    // Guards what follows. Never taken under a pool's.
  std::atomic<bool> draining = false;  // May be read without it.
  absl::flat_hash_map<Handle, std::shared_ptr<Tenant>> tenants;
  HandleTable<Pool> pools;
  HandleTable<StoredSequence> sequences;
  HandleTable<StoredWeight> weights;
  HandleTable<Region> regions;
};

template <typename T>
absl::StatusOr<std::vector<Handle>> Registry::Enter(const Request& request, const CountLimit& limit,
                                                    std::span<const std::shared_ptr<T>> objects,
                                                    HandleTable<T>& table,
                                                    const absl::Status& allowed) {
  ATTND_ASSIGN(const auto tenant, FindOrLost(tenants, request.caller, "lease", request.lease));
  tenant->lease->Renew();
  ATTND_ASSIGN(std::vector<Handle> handles, tenant->requests.Find(request));
  if (!handles.empty()) return handles;
  ATTND_TRY(allowed);
  ATTND_TRY(limit.Check(table.all().size(), objects.size()));
  handles.reserve(objects.size());
  for (const std::shared_ptr<T>& object : objects) {
    object->lease = tenant->lease;
    object->handle = DrawHandle(table.all());
    table.Add(object);
    handles.push_back(object->handle);
  }
  if (absl::Status added = tenant->requests.Add(request, handles, quotas.records()); !added.ok()) {
    for (const Handle handle : handles) table.Take(handle);
    return added;
  }
  return handles;
}

}  // namespace attnd::store
