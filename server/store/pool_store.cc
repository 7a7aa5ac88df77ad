#include "server/store/pool_store.h"

#include <algorithm>

#include "server/store/kv/sequences.h"

namespace attnd::store {
namespace {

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

absl::StatusOr<Handle> PoolStore::Create(const Request& request, const PoolSpec& spec) {
  ATTND_ASSIGN(const std::vector<Handle> earlier, registry_.Recall(request));
  if (!earlier.empty()) return earlier.front();
  ATTND_TRY(registry_.CheckNotDraining());
  return registry_.quotas.OnSomeDevice(
      spec.device, &DeviceQuota::pool_bytes,
      [&](DeviceQuota& target) { return CreateOn(target, request, spec); });
}

absl::StatusOr<Handle> PoolStore::CreateOn(DeviceQuota& target, const Request& request,
                                           PoolSpec spec) {
  spec.device = target.info.name;
  ATTND_ASSIGN(Layout layout, Layout::Of(spec, target.info.topology.homes()));
  auto memory = std::make_unique<DeviceMemory>(
      DeviceMemory{Charge(request.caller.Within(target.pool_bytes))});
  ATTND_TRY(memory->charge.Add(layout.bytes));
  const auto pool = std::make_shared<Pool>(std::move(spec), std::move(layout), target.device,
                                           request.caller.Within(registry_.quotas.records()));
  ATTND_TRY(pool->charge.Add(RecordBytes(pool->spec)));
  for (const GroupSpec& group : pool->spec.groups) {
    if (pool->spec.server_pages) pool->pages.emplace_back(group.pages);
  }
  ATTND_ASSIGN(memory->buffer,
               target.device->AllocateInHomes(pool->layout.bytes, pool->layout.segments));
  pool->memory = registry_.FreedByHousekeeper(std::move(memory));
  const std::lock_guard lock(registry_.mutex);
  ATTND_ASSIGN(const auto handles,
               registry_.Enter<Pool>(request, {registry_.limits.pools, "pools (--max-pools)"},
                                     {&pool, 1}, registry_.pools, registry_.CheckNotDraining()));
  return handles.front();
}

absl::StatusOr<Selection> PoolStore::Find(const Identity& caller, Handle handle) {
  const std::lock_guard lock(registry_.mutex);
  ATTND_ASSIGN(const auto pool, FindOrLost(registry_.pools.all(), caller, "pool", handle));
  pool->lease->Renew();
  return Selection{.pool = pool, .leases = {pool->lease}};
}

void PoolStore::Delete(const Identity& caller, Handle handle) {
  std::unique_lock lock(registry_.mutex);
  if (const auto pool = TakeOwn(registry_.pools, caller, handle))
    registry_.Evict(std::move(lock), {}, {pool});
}

absl::StatusOr<std::shared_ptr<DeviceMemory>> PoolStore::AllocateSelection(const Pool& pool,
                                                                           int64_t bytes) {
  std::shared_ptr<DeviceMemory> made;
  const auto allocate = [&](DeviceQuota& target) -> absl::StatusOr<Handle> {
    Charge charge(pool.lease->owner().Within(target.selection_bytes));
    ATTND_TRY(charge.Add(bytes));
    ATTND_ASSIGN(std::unique_ptr<Buffer> buffer, target.device->Allocate(bytes));
    made = registry_.FreedByHousekeeper(
        std::make_unique<DeviceMemory>(DeviceMemory{std::move(charge), std::move(buffer)}));
    return 0;
  };
  ATTND_TRY(registry_.quotas.OnSomeDevice(pool.spec.device, &DeviceQuota::selection_bytes, allocate)
                .status());
  return made;
}

absl::StatusOr<std::vector<Handle>> PoolStore::AddSequences(const Request& request,
                                                            const Sequences& sequences,
                                                            Lineage lineage) {
  const Handle pool = sequences.front()->pool->handle;
  std::unique_lock lock(registry_.mutex);
  const absl::Status allowed =
      lineage == Lineage::kRoot ? registry_.CheckNotDraining() : absl::OkStatus();
  auto handles =
      registry_.pools.all().contains(pool)
          ? registry_.Enter<StoredSequence>(
                request, {registry_.limits.sequences, "sequences (--max-live-sequences)"},
                sequences, registry_.sequences, allowed)
          : Lost("pool", pool);
  lock.unlock();
  if (!handles.ok() || handles->front() != sequences.front()->handle) Release(sequences);
  return handles;
}

absl::StatusOr<Selection> PoolStore::FindSequences(const Identity& caller, const char* field,
                                                   std::span<const Handle> handles,
                                                   std::shared_ptr<Pool> pool) {
  Selection selection{.pool = std::move(pool)};
  selection.sequences.reserve(handles.size());
  std::vector<std::shared_ptr<Lease>>& leases = selection.leases;
  const std::lock_guard lock(registry_.mutex);
  for (const Handle handle : handles) {
    const auto found = FindOwn(registry_.sequences.all(), caller, handle);
    if (found == registry_.sequences.all().end()) return Lost("sequence", handle);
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

void PoolStore::ReleaseSequences(const Identity& caller, std::span<const Handle> handles) {
  Sequences released;
  released.reserve(handles.size());
  std::unique_lock lock(registry_.mutex);
  for (const Handle handle : handles) {
    auto sequence = TakeOwn(registry_.sequences, caller, handle);
    if (sequence == nullptr) continue;
    sequence->pool->lease->Renew();
    released.push_back(std::move(sequence));
  }
  lock.unlock();
  Release(released);
}

}  // namespace attnd::store
