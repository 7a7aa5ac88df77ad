// Everything that outlives a call, by handle: leases, and the pools, sequences and regions that
// they own.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/base/task_queue.h"
#include "server/store/region.h"
#include "server/store/request_log.h"
#include "server/store/visit.h"

namespace attnd::store {

inline constexpr size_t kMaxLeases = 1 << 14;
inline constexpr size_t kMaxPools = 1 << 12;
inline constexpr size_t kMaxLiveSequences = 1 << 18;
inline constexpr size_t kMaxRegions = 1 << 12;

// A device that pools may be put on.
struct Site {
  Site(DeviceInfo info, std::shared_ptr<Device> device, int64_t max_pool_bytes);

  const DeviceInfo info;
  const std::shared_ptr<Device> device;
  Quota pool_bytes;
};

struct Census {
  int64_t leases = 0;
  int64_t regions = 0;
  std::vector<std::shared_ptr<Pool>> pools;
};

// All methods but AddSite are thread-safe. Those that find state renew its leases, and give "cache
// lost" for a handle that they do not know. Those that free state ignore such a handle.
class Store {
 public:
  // Its own records, batch descriptions and host regions each get a share of `host_memory`.
  explicit Store(int64_t host_memory);

  void AddSite(const DeviceInfo& info, std::shared_ptr<Device> device, int64_t max_pool_bytes);
  const std::deque<Site>& sites() const { return sites_; }

  // One thread, on which device memory is freed and regions are unmapped. CreatePool belongs there
  // too: it blocks, and finds the room that earlier calls have given up.
  TaskQueue& housekeeper() { return housekeeper_; }
  // For batch descriptions, which a stream keeps between calls.
  Quota& batch_bytes() { return batch_bytes_; }

  absl::StatusOr<Handle> OpenLease(Clock::duration ttl);
  absl::StatusOr<std::shared_ptr<Lease>> FindLease(Handle handle);
  void CloseLease(Handle handle);

  // What an earlier `request` made, or nothing if it is new.
  absl::StatusOr<std::vector<Handle>> Recall(const Request& request);

  absl::StatusOr<Handle> CreatePool(const Request& request, PoolSpec spec);
  absl::StatusOr<Selection> FindPool(Handle handle);
  void DeletePool(Handle handle);

  // Gives new sequences of one pool to the request's lease. It releases them if it cannot, or if
  // the request turns out to be a retry.
  absl::StatusOr<std::vector<Handle>> AddSequences(const Request& request,
                                                   const Sequences& sequences);
  // `handles`, which errors call `field`, must be of one pool. With no `pool` there must be one.
  absl::StatusOr<Selection> FindSequences(const char* field, std::span<const Handle> handles,
                                          std::shared_ptr<Pool> pool = nullptr);
  void ReleaseSequences(std::span<const Handle> handles);

  // `map` is not called for a retry.
  absl::StatusOr<std::shared_ptr<Region>> AddRegion(
      const Request& request, const std::function<absl::StatusOr<RegionMemory>()>& map);
  absl::StatusOr<std::shared_ptr<Region>> FindRegion(Handle handle);
  void UnregisterRegion(Handle handle);

  Census TakeCensus();

 private:
  template <typename T>
  using ByHandle = absl::flat_hash_map<Handle, std::shared_ptr<T>>;

  struct Tenant {
    std::shared_ptr<Lease> lease;
    RequestLog requests;
  };

  template <typename T>
  std::shared_ptr<T> FreedByHousekeeper(std::unique_ptr<T> object);
  // Draws handles for the objects and enters them in `map`, unless the request is a retry. Needs
  // the mutex.
  template <typename T>
  absl::StatusOr<std::vector<Handle>> Enter(const Request& request, const char* kind, size_t limit,
                                            std::span<const std::shared_ptr<T>> objects,
                                            ByHandle<T>& map);
  absl::StatusOr<Site*> ChooseSite(const std::string& name);
  // Ends the leases that `ends` picks, and the pool if there is one, with all that is theirs.
  void Evict(const std::function<bool(Handle, const Lease&)>& ends, Handle pool_handle);
  void Reap(const std::stop_token& closing);

  std::deque<Site> sites_;
  Quota record_bytes_;
  Quota batch_bytes_;
  Quota host_region_bytes_;
  TaskQueue housekeeper_{1};  // Ends after the state below, and before the quotas.

  std::mutex mutex_;  // Never taken under a pool's.
  ByHandle<Tenant> tenants_;
  ByHandle<Pool> pools_;
  ByHandle<StoredSequence> sequences_;
  ByHandle<Region> regions_;
  std::condition_variable_any lease_opened_;
  uint64_t leases_opened_ = 0;
  std::jthread reaper_;
};

}  // namespace attnd::store
