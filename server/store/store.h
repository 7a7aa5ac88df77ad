// Everything that outlives a call, by handle: leases, and the pools, sequences, weights and
// regions that they own.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "server/base/task_queue.h"
#include "server/store/kv/sequence_lock.h"
#include "server/store/leases/handle_table.h"
#include "server/store/leases/request_log.h"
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

struct DeviceLimits {
  int64_t pool_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t gpu_bytes = 0;  // Of both together, on a GPU.
};

// A device that pools and weights may be put on.
struct DeviceQuota {
  // Both count against `whole`.
  DeviceQuota(DeviceInfo info, std::shared_ptr<Device> device, const DeviceLimits& limits,
              Quota* whole);

  const DeviceInfo info;
  const std::shared_ptr<Device> device;
  Quota pool_bytes;
  Quota weight_bytes;
};

enum class Lineage : uint8_t { kRoot, kFork };

struct StoreStats {
  int64_t leases = 0;
  int64_t regions = 0;
  std::vector<std::shared_ptr<Pool>> pools;
  absl::flat_hash_map<std::string, int64_t> weights;  // By device.
};

// All methods but AddDevice are thread-safe. Those that find state renew its leases, and give
// "cache lost" for a handle that they do not know or that is not the caller's. Those that free
// state ignore such a handle.
class Store {
 public:
  // Its own records, batch descriptions and host regions each get a share of `host_memory`.
  // Together with uploads, and the pools and weights that lie on the host, they get `kept_on_host`.
  Store(int64_t host_memory, int64_t kept_on_host, const HandleLimits& handle_limits = {});

  const HandleLimits& handle_limits() const { return handle_limits_; }

  void AddDevice(const DeviceInfo& info, std::shared_ptr<Device> device,
                 const DeviceLimits& limits);
  const std::deque<DeviceQuota>& device_quotas() const { return device_quotas_; }

  // One thread, on which device memory is freed and regions are unmapped. CreatePool and
  // BeginUpload belong there too, to find the room that earlier calls have given up.
  TaskQueue& housekeeper() { return housekeeper_; }
  // The one thread that adds to uploads and finishes them.
  TaskQueue& loader() { return loader_; }
  // For batch descriptions, which a stream keeps between calls.
  Budget batch_bytes(Identity& caller) { return caller.Within(batch_bytes_); }

  // It is made at first, and lasts as long as the store.
  Identity& IdentityNamed(const std::string& name);

  // From now on there are no new leases, pools or root sequences.
  void BeginDraining();
  bool draining() const { return draining_; }
  // Whether it has state that a client can still compute with: a sequence, a caller's pool or a
  // finished weight.
  bool InUse();

  // A client could not connect, so every lease gets its whole time again.
  void ReportUnreachable() { unreachable_ = true; }

  absl::StatusOr<Handle> OpenLease(Identity& caller, Clock::duration ttl);
  absl::StatusOr<std::shared_ptr<Lease>> FindLease(const Identity& caller, Handle handle);
  // Whose the lease is, whoever asks. It is not renewed.
  absl::StatusOr<Identity*> OwnerOfLease(Handle handle);
  void CloseLease(const Identity& caller, Handle handle);

  // What an earlier `request` made, or nothing if it is new.
  absl::StatusOr<std::vector<Handle>> Recall(const Request& request);

  absl::StatusOr<Handle> CreatePool(const Request& request, const PoolSpec& spec);
  absl::StatusOr<Selection> FindPool(const Identity& caller, Handle handle);
  void DeletePool(const Identity& caller, Handle handle);

  // Gives new sequences of one pool to the request's lease. It releases them if it cannot, or if
  // the request turns out to be a retry.
  absl::StatusOr<std::vector<Handle>> AddSequences(const Request& request,
                                                   const Sequences& sequences, Lineage lineage);
  // `handles`, which errors call `field`, must be of one pool. With no `pool` there must be one.
  absl::StatusOr<Selection> FindSequences(const Identity& caller, const char* field,
                                          std::span<const Handle> handles,
                                          std::shared_ptr<Pool> pool = nullptr);
  void ReleaseSequences(const Identity& caller, std::span<const Handle> handles);

  // The upload is dropped if it is not found for `idle` before it is finished.
  absl::StatusOr<Handle> BeginUpload(const Request& request, const WeightSpec& spec,
                                     Clock::duration idle);
  absl::StatusOr<WeightUse> FindWeight(const Identity& caller, Handle handle);
  void ReleaseWeights(const Identity& caller, std::span<const Handle> handles);

  // `map` is not called for a retry.
  absl::StatusOr<std::shared_ptr<Region>> AddRegion(
      const Request& request, const std::function<absl::StatusOr<RegionMemory>()>& map);
  absl::StatusOr<std::shared_ptr<Region>> FindRegion(const Identity& caller, Handle handle);
  void UnregisterRegion(const Identity& caller, Handle handle);

  StoreStats Stats();

 private:
  struct Tenant {
    std::shared_ptr<Lease> lease;
    RequestLog requests;
  };

  struct CountLimit {
    absl::Status Check(size_t held, size_t added) const;

    int64_t most;
    const char* unit;  // As a quota's.
  };

  absl::Status CheckNotDraining() const;
  template <typename T>
  std::shared_ptr<T> FreedByHousekeeper(std::unique_ptr<T> object);
  // Draws handles for the objects and enters them in `table`, unless the request is a retry. Any
  // other is refused unless it is `allowed`. Needs the mutex.
  template <typename T>
  absl::StatusOr<std::vector<Handle>> Enter(const Request& request, const CountLimit& limit,
                                            std::span<const std::shared_ptr<T>> objects,
                                            HandleTable<T>& table,
                                            const absl::Status& allowed = {});
  // What `make` gives on the named device. With no name, it takes the device of the first one's
  // model that has used the least of that quota. If there is no room, the others of that model are
  // tried, and then any other GPU for a GPU.
  absl::StatusOr<Handle> OnSomeDevice(
      const std::string& name, Quota DeviceQuota::* quota,
      const std::function<absl::StatusOr<Handle>(DeviceQuota&)>& make);
  absl::StatusOr<Handle> CreatePoolOn(DeviceQuota& target, const Request& request, PoolSpec spec);
  absl::StatusOr<Handle> BeginUploadOn(DeviceQuota& target, const Request& request, WeightSpec spec,
                                       Clock::duration idle);
  // Ends these leases and pools, with all that is theirs. It unlocks the mutex.
  void Evict(std::unique_lock<std::mutex> lock, const std::vector<Handle>& leases,
             HandleTable<Pool>::Objects pools);
  void Reap(const std::stop_token& closing);
  // `lost` is time in which no client could have renewed.
  void EndExpired(Clock::time_point now, Clock::duration lost);

  const HandleLimits handle_limits_;
  std::mutex identities_mutex_;
  absl::node_hash_map<std::string, Identity> identities_;
  Quota kept_on_host_;
  std::deque<Quota> kept_on_gpus_;
  std::deque<DeviceQuota> device_quotas_;
  Quota record_bytes_;
  Quota batch_bytes_;
  Quota host_region_bytes_;
  TaskQueue housekeeper_{1};  // Ends after the state below, and before the quotas.
  TaskQueue loader_{1};

  std::mutex mutex_;                    // Never taken under a pool's.
  std::atomic<bool> draining_ = false;  // Set under the mutex.
  absl::flat_hash_map<Handle, std::shared_ptr<Tenant>> tenants_;
  HandleTable<Pool> pools_;
  HandleTable<StoredSequence> sequences_;
  HandleTable<StoredWeight> weights_;
  HandleTable<Region> regions_;
  std::atomic<bool> unreachable_ = false;
  std::jthread reaper_;
};

}  // namespace attnd::store
