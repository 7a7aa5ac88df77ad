#include "server/store/region_store.h"

namespace attnd::store {

absl::StatusOr<std::shared_ptr<Region>> RegionStore::Add(
    const Request& request, const std::function<absl::StatusOr<RegionMemory>()>& map) {
  ATTND_ASSIGN(const std::vector<Handle> earlier, registry_.Recall(request));
  if (!earlier.empty()) return Find(request.caller, earlier.front());
  ATTND_ASSIGN(RegionMemory memory, map());
  // The pages of a memfd count against the process that touches them first.
  Charge charge(request.caller.Within(registry_.quotas.host_regions()));
  if (memory.device.empty()) ATTND_TRY(charge.Add(memory.size));
  if (memory.device.empty() && memory.size <= kMaxPinnedRegionSize) {
    memory.pinned =
        registry_.quotas.Pin(std::span(static_cast<char*>(memory.buffer->data()), memory.size));
  }
  const auto region =
      registry_.FreedByHousekeeper(std::make_unique<Region>(std::move(memory), std::move(charge)));
  const std::lock_guard lock(registry_.mutex);
  ATTND_ASSIGN(
      const auto handles,
      registry_.Enter<Region>(request, {registry_.limits.regions, "regions (--max-regions)"},
                              {&region, 1}, registry_.regions));
  return FindOrLost(registry_.regions.all(), request.caller, "region", handles.front());
}

absl::StatusOr<std::shared_ptr<Region>> RegionStore::Find(const Identity& caller, Handle handle) {
  const std::lock_guard lock(registry_.mutex);
  ATTND_ASSIGN(auto region, FindOrLost(registry_.regions.all(), caller, "region", handle));
  region->lease->Renew();
  return region;
}

void RegionStore::Unregister(const Identity& caller, Handle handle) {
  const std::lock_guard lock(registry_.mutex);
  TakeOwn(registry_.regions, caller, handle);
}

}  // namespace attnd::store
