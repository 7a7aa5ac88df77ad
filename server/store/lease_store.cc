#include "server/store/lease_store.h"

#include <spdlog/spdlog.h>

#include "absl/strings/escaping.h"
#include "server/base/pause.h"

namespace attnd::store {
namespace {

constexpr std::chrono::milliseconds kReapInterval(100);

}  // namespace

LeaseStore::LeaseStore(Registry& registry)
    : registry_(registry), reaper_([this](const std::stop_token& closing) { Reap(closing); }) {}

absl::StatusOr<Handle> LeaseStore::Open(Identity& caller, Clock::duration ttl) {
  const auto tenant =
      std::make_shared<Registry::Tenant>(Registry::Tenant{std::make_shared<Lease>(caller, ttl)});
  const std::lock_guard lock(registry_.mutex);
  ATTND_TRY(registry_.CheckNotDraining());
  const CountLimit limit{registry_.limits.leases, "leases (--max-leases)"};
  ATTND_TRY(limit.Check(registry_.tenants.size(), 1));
  const Handle handle = DrawHandle(registry_.tenants);
  registry_.tenants.emplace(handle, tenant);
  return handle;
}

absl::StatusOr<std::shared_ptr<Lease>> LeaseStore::Find(const Identity& caller, Handle handle) {
  const std::lock_guard lock(registry_.mutex);
  ATTND_ASSIGN(const auto tenant, FindOrLost(registry_.tenants, caller, "lease", handle));
  tenant->lease->Renew();
  return tenant->lease;
}

absl::StatusOr<Identity*> LeaseStore::OwnerOf(Handle handle) {
  const std::lock_guard lock(registry_.mutex);
  const auto found = registry_.tenants.find(handle);
  if (found == registry_.tenants.end()) return Lost("lease", handle);
  return &found->second->lease->owner();
}

void LeaseStore::Close(const Identity& caller, Handle handle) {
  std::unique_lock lock(registry_.mutex);
  if (FindOwn(registry_.tenants, caller, handle) != registry_.tenants.end())
    registry_.Evict(std::move(lock), {handle}, {});
}

void LeaseStore::Reap(const std::stop_token& closing) {
  for (Clock::time_point last = Clock::now(); Pause(closing, kReapInterval);) {
    const Clock::time_point now = Clock::now();
    // A round that comes late shows that the process was stopped, or its machine paused.
    Clock::duration lost = now - std::exchange(last, now);
    if (lost < 2 * kReapInterval) lost = {};
    EndExpired(now, unreachable_.exchange(false) ? Clock::duration::max() : lost);
  }
}

void LeaseStore::EndExpired(Clock::time_point now, Clock::duration lost) {
  std::unique_lock lock(registry_.mutex);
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
  for (const auto& [handle, weight] : registry_.weights.all()) {
    if (!weight->finished() && expired(*weight->upload, "an upload")) uploads.push_back(handle);
  }
  for (const Handle handle : uploads) registry_.weights.Take(handle);
  std::vector<Handle> leases;
  for (const auto& [handle, tenant] : registry_.tenants) {
    if (expired(*tenant->lease, "a lease")) leases.push_back(handle);
  }
  registry_.Evict(std::move(lock), leases, {});
  for (const std::string& note : notes) spdlog::warn(note);
}

}  // namespace attnd::store
