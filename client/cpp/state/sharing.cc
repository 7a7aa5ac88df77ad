#include "client/cpp/state/sharing.h"

#include <iostream>

#include "client/cpp/base/cuda.h"

namespace attnd::client {

absl::StatusOr<std::string> NameOfGpu(Connection& server, int gpu, const std::string& wanted,
                                      const Budget& budget) {
  if (gpu == TensorView::kHost) return "";
  ATTND_ASSIGN(const auto status, server.Status(budget));
  for (const v1::Device& device : status->devices()) {
    if (device.uuid().empty() || (!wanted.empty() && device.name() != wanted)) continue;
    ATTND_ASSIGN(const bool same, cuda::HasUuid(gpu, device.uuid()));
    if (same) return device.name();
  }
  return "";
}

bool Sharing::MayShare(int gpu, int64_t bytes) {
  if (!server_->settings()->options.regions) return false;
  const std::lock_guard lock(mutex_);
  const Refusal& refusal = refusals_[gpu];
  return bytes < refusal.bytes || Now() >= refusal.until;
}

absl::StatusOr<SharedMemory> Sharing::TryShare(int gpu, const std::string& device, int64_t bytes,
                                               Inherit inherit, const Budget& budget) {
  std::unique_lock lock(mutex_);
  if (lease_ == nullptr) {
    lock.unlock();
    ATTND_ASSIGN(Lease opened, LeaseOn(server_, budget));
    lock.lock();
    if (lease_ == nullptr) lease_ = own_lease_.emplace(std::move(opened)).state();
    lock.unlock();  // Before a lease that came second is closed.
  } else {
    lock.unlock();
  }
  return gpu == TensorView::kHost ? ShareHost(lease_, bytes, inherit, budget)
                                  : ShareGpu(lease_, gpu, device, bytes, budget);
}

absl::StatusOr<std::shared_ptr<SharedMemory>> Sharing::Share(int gpu, const std::string& device,
                                                             int64_t bytes, Inherit inherit,
                                                             const Budget& budget) {
  if (!MayShare(gpu, bytes)) return nullptr;
  const bool on_host = gpu == TensorView::kHost;
  ATTND_ASSIGN(const std::string name, NameOfGpu(*server_, gpu, device, budget));
  if (!on_host && name.empty()) return nullptr;
  ATTND_ASSIGN(const auto status, server_->Status(budget));
  // A socket that is not there only means that the server is on another machine.
  const bool offered = !on_host || ReachRegionSocket(status->regions(), budget).ok();
  absl::StatusOr<SharedMemory> shared;
  if (offered) shared = TryShare(gpu, name, bytes, inherit, budget);
  if (shared.ok()) return std::make_shared<SharedMemory>(*std::move(shared));
  const absl::Status& error = shared.status();
  // The socket at that path may be another server's, which does not know the lease either.
  if (absl::IsNotFound(error) && Lost(budget)) return error;
  ATTND_TRY(budget.Check());
  if (absl::IsCancelled(error)) return error;
  if (absl::IsUnavailable(error) && !IsDraining(error)) return nullptr;  // The call will retry.

  const std::lock_guard lock(mutex_);
  Refusal& refusal = refusals_[gpu];
  refusal.bytes = absl::IsResourceExhausted(error) ? bytes : 0;
  refusal.until = Now() + absl::Seconds(10);
  if (offered && !IsDraining(error) && !absl::IsNotFound(error) &&
      !std::exchange(refusal.reported, true)) {
    std::cerr << absl::StrCat("attnd shares no memory on ", on_host ? "the host" : name,
                              ", so calls are slower: ", error.message(), "\n");
  }
  return nullptr;
}

void Sharing::Expose(const std::shared_ptr<SharedMemory>& shared) {
  const std::lock_guard lock(mutex_);
  std::erase_if(exposed_, [](const auto& each) { return each.memory.expired(); });
  exposed_.push_back({shared, shared->memory.get(), shared->region.size()});
}

std::shared_ptr<SharedMemory> Sharing::Holding(const TensorView& view) {
  const std::lock_guard lock(mutex_);
  for (const auto& [memory, start, size] : exposed_) {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(view.data) - reinterpret_cast<uintptr_t>(start);
    if (std::cmp_less(offset, size) && std::cmp_less_equal(offset + view.bytes(), size) &&
        offset % 16 == 0 && IsDense(view) && !memory.expired()) {
      return memory.lock();
    }
  }
  return nullptr;
}

bool Sharing::Lost(const Budget& budget) {
  v1::RenewLeaseRequest request;
  if (const std::lock_guard lock(mutex_); lease_ != nullptr) request.set_lease(lease_->handle());
  return request.lease() != 0 &&
         absl::IsNotFound(server_->Call<v1::Lease>("RenewLease", request, budget).status());
}

void Sharing::Close() { own_lease_.reset(); }

}  // namespace attnd::client
