#include "server/store/weight_store.h"

namespace attnd::store {

absl::StatusOr<Handle> WeightStore::BeginUpload(const Request& request, const WeightSpec& spec,
                                                Clock::duration idle) {
  ATTND_ASSIGN(const std::vector<Handle> earlier, registry_.Recall(request));
  if (!earlier.empty()) return earlier.front();
  return registry_.quotas.OnSomeDevice(
      spec.device, &DeviceQuota::weight_bytes,
      [&](DeviceQuota& target) { return BeginUploadOn(target, request, spec, idle); });
}

absl::StatusOr<Handle> WeightStore::BeginUploadOn(DeviceQuota& target, const Request& request,
                                                  WeightSpec spec, Clock::duration idle) {
  spec.device = target.info.name;
  ATTND_ASSIGN(auto begun, StoredWeight::Begin(std::move(spec), target.device, request.caller, idle,
                                               target.weight_bytes, registry_.quotas.host()));
  const auto weight = registry_.FreedByHousekeeper(std::move(begun));
  const std::lock_guard lock(registry_.mutex);
  ATTND_ASSIGN(
      const auto handles,
      registry_.Enter<StoredWeight>(request, {registry_.limits.weights, "weights (--max-weights)"},
                                    {&weight, 1}, registry_.weights));
  return handles.front();
}

absl::StatusOr<WeightUse> WeightStore::Find(const Identity& caller, Handle handle) {
  const std::lock_guard lock(registry_.mutex);
  ATTND_ASSIGN(auto weight, FindOrLost(registry_.weights.all(), caller, "weight", handle));
  return WeightUse(std::move(weight));
}

void WeightStore::Release(const Identity& caller, std::span<const Handle> handles) {
  const std::lock_guard lock(registry_.mutex);
  for (const Handle handle : handles) TakeOwn(registry_.weights, caller, handle);
}

}  // namespace attnd::store
