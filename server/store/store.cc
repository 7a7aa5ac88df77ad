#include "server/store/store.h"

#include <algorithm>
#include <tuple>

#include <spdlog/spdlog.h>

#include "absl/random/random.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "server/base/pause.h"
#include "server/store/kv/sequences.h"

namespace attnd::store {
namespace {

constexpr std::chrono::milliseconds kReapInterval(100);

// 53 bits, so that every JSON reader keeps it whole.
template <typename Map>
Handle DrawHandle(const Map& taken) {
  thread_local absl::BitGen random;
  while (true) {
    const auto handle = absl::Uniform<Handle>(random, 1U, Handle{1} << 53);
    if (!taken.contains(handle)) return handle;
  }
}

// Every handle that a client sends is looked up here, and another's is as good as missing.
template <typename Map>
auto FindOwn(const Map& map, const Identity& caller, Handle handle) {
  const auto found = map.find(handle);
  return found != map.end() && &found->second->lease->owner() == &caller ? found : map.end();
}

template <typename Map>
absl::StatusOr<typename Map::mapped_type> Find(const Map& map, const Identity& caller,
                                               const char* kind, Handle handle) {
  const auto found = FindOwn(map, caller, handle);
  if (found == map.end()) return Lost(kind, handle);
  return found->second;
}

// Takes an object and renews its lease, or returns null.
template <typename T>
std::shared_ptr<T> Remove(HandleTable<T>& table, const Identity& caller, Handle handle) {
  const auto found = FindOwn(table.all(), caller, handle);
  if (found == table.all().end()) return nullptr;
  found->second->lease->Renew();
  return table.Take(handle);
}

int64_t RecordBytes(const PoolSpec& spec) {
  size_t bytes = sizeof(Pool);
  for (const GroupSpec& group : spec.groups) {
    bytes += sizeof(group) + group.layers.size() * 2 * sizeof(Layer) +
             (group.key_scales.size() + group.value_scales.size()) * sizeof(float) +
             (spec.server_pages ? group.pages * PageAllocator::kBytesPerPage : 0);
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace

DeviceQuota::DeviceQuota(DeviceInfo info, std::shared_ptr<Device> device,
                         const DeviceLimits& limits, Quota* whole)
    : info(std::move(info)),
      device(std::move(device)),
      pool_bytes(limits.pool_bytes, "bytes of pools on " + this->info.name + " (--max-pool-bytes)",
                 whole),
      weight_bytes(limits.weight_bytes,
                   "bytes of weights on " + this->info.name + " (--max-weight-bytes)", whole) {}

Store::Store(int64_t host_memory, int64_t kept_on_host, const HandleLimits& handle_limits)
    : handle_limits_(handle_limits),
      kept_on_host_(kept_on_host, "bytes of all state in the host's memory"),
      record_bytes_(host_memory / 16, "bytes of page tables and other records", &kept_on_host_),
      batch_bytes_(host_memory / 16, "bytes of batch descriptions", &kept_on_host_),
      host_region_bytes_(host_memory / 4, "bytes of host regions", &kept_on_host_),
      reaper_([this](const std::stop_token& closing) { Reap(closing); }) {}

void Store::AddDevice(const DeviceInfo& info, std::shared_ptr<Device> device,
                      const DeviceLimits& limits) {
  Quota& whole = !info.uses_host_memory()
                     ? kept_on_gpus_.emplace_back(
                           limits.gpu_bytes, "bytes of pools and weights together on " + info.name)
                     : kept_on_host_;
  device_quotas_.emplace_back(info, std::move(device), limits, &whole);
}

Identity& Store::IdentityNamed(const std::string& name) {
  const std::lock_guard lock(identities_mutex_);
  return identities_.try_emplace(name, name).first->second;
}

void Store::BeginDraining() {
  const std::lock_guard lock(mutex_);
  draining_ = true;
}

absl::Status Store::CountLimit::Check(size_t held, size_t added) const {
  if (static_cast<int64_t>(held + added) <= most) return absl::OkStatus();
  return PastLimit(most, unit, static_cast<int64_t>(held), static_cast<int64_t>(added));
}

absl::Status Store::CheckNotDraining() const {
  if (!draining_) return absl::OkStatus();
  return ShuttingDown("the server is shutting down, and takes no new lease, pool or root sequence");
}

bool Store::InUse() {
  const std::lock_guard lock(mutex_);
  return !sequences_.all().empty() || std::ranges::any_of(pools_.all(), [](const auto& each) {
    return !each.second->spec.server_pages;
  }) || std::ranges::any_of(weights_.all(), [](const auto& each) {
    return each.second->finished();
  });
}

template <typename T>
std::shared_ptr<T> Store::FreedByHousekeeper(std::unique_ptr<T> object) {
  return {object.release(), [this](T* unused) { housekeeper_.Post([unused] { delete unused; }); }};
}

template <typename T>
absl::StatusOr<std::vector<Handle>> Store::Enter(const Request& request, const CountLimit& limit,
                                                 std::span<const std::shared_ptr<T>> objects,
                                                 HandleTable<T>& table,
                                                 const absl::Status& allowed) {
  ATTND_ASSIGN(const auto tenant, Find(tenants_, request.caller, "lease", request.lease));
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
  if (absl::Status added = tenant->requests.Add(request, handles, record_bytes_); !added.ok()) {
    for (const Handle handle : handles) table.Take(handle);
    return added;
  }
  return handles;
}

absl::StatusOr<Handle> Store::OpenLease(Identity& caller, Clock::duration ttl) {
  const auto tenant = std::make_shared<Tenant>(Tenant{std::make_shared<Lease>(caller, ttl)});
  const std::lock_guard lock(mutex_);
  ATTND_TRY(CheckNotDraining());
  const CountLimit limit{handle_limits_.leases, "leases (--max-leases)"};
  ATTND_TRY(limit.Check(tenants_.size(), 1));
  const Handle handle = DrawHandle(tenants_);
  tenants_.emplace(handle, tenant);
  return handle;
}

absl::StatusOr<std::shared_ptr<Lease>> Store::FindLease(const Identity& caller, Handle handle) {
  const std::lock_guard lock(mutex_);
  ATTND_ASSIGN(const auto tenant, Find(tenants_, caller, "lease", handle));
  tenant->lease->Renew();
  return tenant->lease;
}

absl::StatusOr<Identity*> Store::OwnerOfLease(Handle handle) {
  const std::lock_guard lock(mutex_);
  const auto found = tenants_.find(handle);
  if (found == tenants_.end()) return Lost("lease", handle);
  return &found->second->lease->owner();
}

void Store::CloseLease(const Identity& caller, Handle handle) {
  std::unique_lock lock(mutex_);
  if (FindOwn(tenants_, caller, handle) != tenants_.end()) Evict(std::move(lock), {handle}, {});
}

absl::StatusOr<std::vector<Handle>> Store::Recall(const Request& request) {
  const std::lock_guard lock(mutex_);
  ATTND_ASSIGN(const auto tenant, Find(tenants_, request.caller, "lease", request.lease));
  tenant->lease->Renew();
  return tenant->requests.Find(request);
}

absl::StatusOr<Handle> Store::OnSomeDevice(
    const std::string& name, Quota DeviceQuota::* quota,
    const std::function<absl::StatusOr<Handle>(DeviceQuota&)>& make) {
  const DeviceInfo& first = device_quotas_.front().info;
  std::vector<std::tuple<bool, int64_t, size_t>> ranked;
  for (size_t i = 0; i < device_quotas_.size(); ++i) {
    const DeviceInfo& info = device_quotas_[i].info;
    if (name.empty() ? info.is_gpu() != first.is_gpu() : info.name != name) continue;
    ranked.emplace_back(info.model != first.model, (device_quotas_[i].*quota).used(), i);
  }
  std::ranges::sort(ranked);
  absl::Status refusal;
  for (const auto& [other_model, used, index] : ranked) {
    absl::StatusOr<Handle> made = make(device_quotas_[index]);
    if (!absl::IsResourceExhausted(made.status())) return made;
    refusal.Update(made.status());
  }
  ATTND_TRY(refusal);
  const auto name_of = [](std::string* out, const DeviceQuota& target) {
    *out += target.info.name;
  };
  return Invalid("spec.device is \"", name,
                 "\", but must be one of: ", absl::StrJoin(device_quotas_, ", ", name_of));
}

absl::StatusOr<Handle> Store::CreatePool(const Request& request, const PoolSpec& spec) {
  ATTND_ASSIGN(const std::vector<Handle> earlier, Recall(request));
  if (!earlier.empty()) return earlier.front();
  ATTND_TRY(CheckNotDraining());
  return OnSomeDevice(spec.device, &DeviceQuota::pool_bytes,
                      [&](DeviceQuota& target) { return CreatePoolOn(target, request, spec); });
}

absl::StatusOr<Handle> Store::CreatePoolOn(DeviceQuota& target, const Request& request,
                                           PoolSpec spec) {
  spec.device = target.info.name;
  ATTND_ASSIGN(Layout layout, Layout::Of(spec, target.info.topology.homes()));
  auto memory =
      std::make_unique<PoolMemory>(PoolMemory{Charge(request.caller.Within(target.pool_bytes))});
  ATTND_TRY(memory->charge.Add(layout.bytes));
  const auto pool = std::make_shared<Pool>(std::move(spec), std::move(layout), target.device,
                                           request.caller.Within(record_bytes_));
  ATTND_TRY(pool->charge.Add(RecordBytes(pool->spec)));
  for (const GroupSpec& group : pool->spec.groups) {
    if (pool->spec.server_pages) pool->pages.emplace_back(group.pages);
  }
  ATTND_ASSIGN(memory->buffer,
               target.device->AllocateInHomes(pool->layout.bytes, pool->layout.segments));
  pool->memory = FreedByHousekeeper(std::move(memory));
  const std::lock_guard lock(mutex_);
  ATTND_ASSIGN(const auto handles,
               Enter<Pool>(request, {handle_limits_.pools, "pools (--max-pools)"}, {&pool, 1},
                           pools_, CheckNotDraining()));
  return handles.front();
}

absl::StatusOr<Selection> Store::FindPool(const Identity& caller, Handle handle) {
  const std::lock_guard lock(mutex_);
  ATTND_ASSIGN(const auto pool, Find(pools_.all(), caller, "pool", handle));
  pool->lease->Renew();
  return Selection{.pool = pool, .leases = {pool->lease}};
}

void Store::DeletePool(const Identity& caller, Handle handle) {
  std::unique_lock lock(mutex_);
  if (const auto pool = Remove(pools_, caller, handle)) Evict(std::move(lock), {}, {pool});
}

absl::StatusOr<std::vector<Handle>> Store::AddSequences(const Request& request,
                                                        const Sequences& sequences,
                                                        Lineage lineage) {
  const Handle pool = sequences.front()->pool->handle;
  std::unique_lock lock(mutex_);
  const absl::Status allowed = lineage == Lineage::kRoot ? CheckNotDraining() : absl::OkStatus();
  auto handles = pools_.all().contains(pool)
                     ? Enter<StoredSequence>(
                           request, {handle_limits_.sequences, "sequences (--max-live-sequences)"},
                           sequences, sequences_, allowed)
                     : Lost("pool", pool);
  lock.unlock();
  if (!handles.ok() || handles->front() != sequences.front()->handle) Release(sequences);
  return handles;
}

absl::StatusOr<Selection> Store::FindSequences(const Identity& caller, const char* field,
                                               std::span<const Handle> handles,
                                               std::shared_ptr<Pool> pool) {
  Selection selection{.pool = std::move(pool)};
  selection.sequences.reserve(handles.size());
  std::vector<std::shared_ptr<Lease>>& leases = selection.leases;
  const std::lock_guard lock(mutex_);
  for (const Handle handle : handles) {
    const auto found = FindOwn(sequences_.all(), caller, handle);
    if (found == sequences_.all().end()) return Lost("sequence", handle);
    const StoredSequence& sequence = *found->second;
    if (selection.pool == nullptr) selection.pool = sequence.pool;
    if (sequence.pool != selection.pool) {
      return Invalid(field, "[", selection.sequences.size(), "] is in pool ", sequence.pool->handle,
                     ", but must be in pool ", selection.pool->handle);
    }
    selection.sequences.push_back(found->second);
    if (leases.empty() || leases.back() != sequence.lease) leases.push_back(sequence.lease);
  }
  leases.push_back(selection.pool->lease);
  std::ranges::sort(leases);
  leases.erase(std::unique(leases.begin(), leases.end()), leases.end());
  for (const auto& lease : leases) lease->Renew();
  return selection;
}

void Store::ReleaseSequences(const Identity& caller, std::span<const Handle> handles) {
  Sequences released;
  released.reserve(handles.size());
  std::unique_lock lock(mutex_);
  for (const Handle handle : handles) {
    auto sequence = Remove(sequences_, caller, handle);
    if (sequence == nullptr) continue;
    sequence->pool->lease->Renew();
    released.push_back(std::move(sequence));
  }
  lock.unlock();
  Release(released);
}

absl::StatusOr<Handle> Store::BeginUpload(const Request& request, const WeightSpec& spec,
                                          Clock::duration idle) {
  ATTND_ASSIGN(const std::vector<Handle> earlier, Recall(request));
  if (!earlier.empty()) return earlier.front();
  return OnSomeDevice(spec.device, &DeviceQuota::weight_bytes, [&](DeviceQuota& target) {
    return BeginUploadOn(target, request, spec, idle);
  });
}

absl::StatusOr<Handle> Store::BeginUploadOn(DeviceQuota& target, const Request& request,
                                            WeightSpec spec, Clock::duration idle) {
  spec.device = target.info.name;
  ATTND_ASSIGN(auto begun, StoredWeight::Begin(std::move(spec), target.device, request.caller, idle,
                                               target.weight_bytes, kept_on_host_));
  const auto weight = FreedByHousekeeper(std::move(begun));
  const std::lock_guard lock(mutex_);
  ATTND_ASSIGN(const auto handles,
               Enter<StoredWeight>(request, {handle_limits_.weights, "weights (--max-weights)"},
                                   {&weight, 1}, weights_));
  return handles.front();
}

absl::StatusOr<WeightUse> Store::FindWeight(const Identity& caller, Handle handle) {
  const std::lock_guard lock(mutex_);
  ATTND_ASSIGN(auto weight, Find(weights_.all(), caller, "weight", handle));
  return WeightUse(std::move(weight));
}

void Store::ReleaseWeights(const Identity& caller, std::span<const Handle> handles) {
  const std::lock_guard lock(mutex_);
  for (const Handle handle : handles) Remove(weights_, caller, handle);
}

absl::StatusOr<std::shared_ptr<Region>> Store::AddRegion(
    const Request& request, const std::function<absl::StatusOr<RegionMemory>()>& map) {
  ATTND_ASSIGN(const std::vector<Handle> earlier, Recall(request));
  if (!earlier.empty()) return FindRegion(request.caller, earlier.front());
  ATTND_ASSIGN(RegionMemory memory, map());
  // The pages of a memfd count against the process that touches them first.
  Charge charge(request.caller.Within(host_region_bytes_));
  if (memory.device.empty()) ATTND_TRY(charge.Add(memory.size));
  const auto region =
      FreedByHousekeeper(std::make_unique<Region>(std::move(memory), std::move(charge)));
  const std::lock_guard lock(mutex_);
  ATTND_ASSIGN(const auto handles,
               Enter<Region>(request, {handle_limits_.regions, "regions (--max-regions)"},
                             {&region, 1}, regions_));
  return Find(regions_.all(), request.caller, "region", handles.front());
}

absl::StatusOr<std::shared_ptr<Region>> Store::FindRegion(const Identity& caller, Handle handle) {
  const std::lock_guard lock(mutex_);
  ATTND_ASSIGN(auto region, Find(regions_.all(), caller, "region", handle));
  region->lease->Renew();
  return region;
}

void Store::UnregisterRegion(const Identity& caller, Handle handle) {
  const std::lock_guard lock(mutex_);
  Remove(regions_, caller, handle);
}

StoreStats Store::Stats() {
  const std::lock_guard lock(mutex_);
  StoreStats stats{.leases = std::ssize(tenants_), .regions = std::ssize(regions_.all())};
  for (const auto& [handle, pool] : pools_.all()) stats.pools.push_back(pool);
  for (const auto& [handle, weight] : weights_.all()) ++stats.weights[weight->spec.device];
  return stats;
}

void Store::Evict(std::unique_lock<std::mutex> lock, const std::vector<Handle>& leases,
                  HandleTable<Pool>::Objects pools) {
  std::vector<std::shared_ptr<Tenant>> tenants;
  HandleTable<Region>::Objects regions;
  HandleTable<StoredWeight>::Objects weights;
  Sequences sequences;
  for (const Handle handle : leases) {
    const Lease* const lease = tenants.emplace_back(tenants_.extract(handle).mapped())->lease.get();
    regions_.TakeAllOf(lease, regions);
    weights_.TakeAllOf(lease, weights);
    pools_.TakeAllOf(lease, pools);
    sequences_.TakeAllOf(lease, sequences);
  }
  for (const auto& pool : pools) sequences_.TakeAllOf(pool.get(), sequences);
  lock.unlock();

  for (const auto& pool : pools) {
    const std::lock_guard pool_lock(pool->mutex);
    pool->memory = nullptr;
  }
  Release(sequences);
}

void Store::Reap(const std::stop_token& closing) {
  for (Clock::time_point last = Clock::now(); Pause(closing, kReapInterval);) {
    const Clock::time_point now = Clock::now();
    // A round that comes late shows that the process was stopped, or its machine paused.
    Clock::duration lost = now - std::exchange(last, now);
    if (lost < 2 * kReapInterval) lost = {};
    EndExpired(now, unreachable_.exchange(false) ? Clock::duration::max() : lost);
  }
}

void Store::EndExpired(Clock::time_point now, Clock::duration lost) {
  std::unique_lock lock(mutex_);
  std::vector<std::string> notes;
  const auto expired = [&](Lease& lease, const char* kind) {
    lease.Forgive(lost, now);
    if (lease.Deadline(now) > now) return false;
    const std::string& owner = lease.owner().name;
    notes.push_back(absl::StrCat(kind, owner.empty() ? "" : " of ", absl::CEscape(owner),
                                 " has expired after ", Seconds(lease.ttl()).count(),
                                 " s with no call, and its state is freed"));
    return true;
  };
  std::vector<Handle> uploads;
  for (const auto& [handle, weight] : weights_.all()) {
    if (!weight->finished() && expired(*weight->upload, "an upload")) uploads.push_back(handle);
  }
  for (const Handle handle : uploads) weights_.Take(handle);
  std::vector<Handle> leases;
  for (const auto& [handle, tenant] : tenants_) {
    if (expired(*tenant->lease, "a lease")) leases.push_back(handle);
  }
  Evict(std::move(lock), leases, {});
  for (const std::string& note : notes) spdlog::warn(note);
}

}  // namespace attnd::store
