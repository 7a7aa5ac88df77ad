#include "server/store/quotas.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_join.h"

namespace attnd::store {

DeviceQuota::DeviceQuota(DeviceInfo info, std::shared_ptr<Device> device,
                         const DeviceLimits& limits, Quota* whole)
    : info(std::move(info)),
      device(std::move(device)),
      pool_bytes(limits.pool_bytes, "bytes of pools on " + this->info.name + " (--max-pool-bytes)",
                 whole),
      weight_bytes(limits.weight_bytes,
                   "bytes of weights on " + this->info.name + " (--max-weight-bytes)", whole),
      selection_bytes(limits.selection_bytes, "bytes of kept selections on " + this->info.name,
                      this->info.uses_host_memory() ? whole : nullptr) {}

Quotas::Quotas(int64_t host_memory, int64_t kept_on_host)
    : host_(kept_on_host, "bytes of all state in the host's memory"),
      records_(host_memory / 16, "bytes of page tables and other records", &host_),
      batches_(host_memory / 16, "bytes of batch descriptions", &host_),
      host_regions_(host_memory / 4, "bytes of host regions", &host_) {}

void Quotas::AddDevice(const DeviceInfo& info, std::shared_ptr<Device> device,
                       const DeviceLimits& limits) {
  Quota& whole = !info.uses_host_memory()
                     ? gpus_.emplace_back(limits.gpu_bytes,
                                          "bytes of pools and weights together on " + info.name)
                     : host_;
  devices_.emplace_back(info, std::move(device), limits, &whole);
}

std::unique_ptr<Buffer> Quotas::Pin(std::span<char> host) const {
  for (const DeviceQuota& each : devices_) {
    if (std::unique_ptr<Buffer> pinned = each.device->Pin(host)) return pinned;
  }
  return nullptr;
}

Identity& Quotas::IdentityNamed(const std::string& name) {
  const std::lock_guard lock(identities_mutex_);
  return identities_.try_emplace(name, name).first->second;
}

absl::StatusOr<Handle> Quotas::OnSomeDevice(
    const std::string& name, Quota DeviceQuota::* quota,
    const std::function<absl::StatusOr<Handle>(DeviceQuota&)>& make) {
  const DeviceInfo& first = devices_.front().info;
  std::vector<std::tuple<bool, int64_t, size_t>> ranked;
  for (size_t i = 0; i < devices_.size(); ++i) {
    const DeviceInfo& info = devices_[i].info;
    if (name.empty() ? info.is_gpu() != first.is_gpu() : info.name != name) continue;
    ranked.emplace_back(info.model != first.model, (devices_[i].*quota).used(), i);
  }
  std::ranges::sort(ranked);
  absl::Status refusal;
  for (const auto& [other_model, used, index] : ranked) {
    absl::StatusOr<Handle> made = make(devices_[index]);
    if (!absl::IsResourceExhausted(made.status())) return made;
    refusal.Update(made.status());
  }
  ATTND_TRY(refusal);
  const auto name_of = [](std::string* out, const DeviceQuota& target) {
    *out += target.info.name;
  };
  return Invalid("spec.device is \"", name,
                 "\", but must be one of: ", absl::StrJoin(devices_, ", ", name_of));
}

}  // namespace attnd::store
