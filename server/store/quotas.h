// The limits on the bytes of state: each identity's, each device's and the host's.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "absl/container/node_hash_map.h"
#include "kernels/api/backend.h"
#include "server/store/leases/lease.h"

namespace attnd::store {

struct DeviceLimits {
  int64_t pool_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t gpu_bytes = 0;  // Of both together, on a GPU.
  int64_t selection_bytes = 0;
};

// A device that pools and weights may be put on.
struct DeviceQuota {
  // Pools and weights count against `whole`.
  DeviceQuota(DeviceInfo info, std::shared_ptr<Device> device, const DeviceLimits& limits,
              Quota* whole);

  const DeviceInfo info;
  const std::shared_ptr<Device> device;
  Quota pool_bytes;
  Quota weight_bytes;
  // Of the results that Select keeps. It is apart, as an engine's pool takes all that it may.
  Quota selection_bytes;
};

// All methods but AddDevice are thread-safe.
class Quotas {
 public:
  // Records, batch descriptions and host regions each get a share of `host_memory`. Together with
  // uploads, and the pools and weights that lie on the host, they get `kept_on_host`.
  Quotas(int64_t host_memory, int64_t kept_on_host);

  void AddDevice(const DeviceInfo& info, std::shared_ptr<Device> device,
                 const DeviceLimits& limits);
  const std::deque<DeviceQuota>& devices() const { return devices_; }

  // MemoryManager::Pin, on the first device that does it.
  std::unique_ptr<Buffer> Pin(std::span<char> host) const;

  // The identity is made at first, and lasts as long as the store.
  Identity& IdentityNamed(const std::string& name);

  Quota& host() { return host_; }
  Quota& records() { return records_; }
  Quota& batches() { return batches_; }
  Quota& host_regions() { return host_regions_; }

  // Calls `make` for the named device. With no name, it takes the device of the first one's model
  // that has used least of that quota. If there is no room, it tries the others of that model, and
  // then any other GPU for a GPU.
  absl::StatusOr<Handle> OnSomeDevice(
      const std::string& name, Quota DeviceQuota::* quota,
      const std::function<absl::StatusOr<Handle>(DeviceQuota&)>& make);

 private:
  std::mutex identities_mutex_;
  absl::node_hash_map<std::string, Identity> identities_;
  Quota host_;
  Quota records_;
  Quota batches_;
  Quota host_regions_;
  std::deque<Quota> gpus_;
  std::deque<DeviceQuota> devices_;
};

}  // namespace attnd::store
