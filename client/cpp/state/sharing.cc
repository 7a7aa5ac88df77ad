#include "client/cpp/state/sharing.h"

#include <algorithm>
#include <bit>
#include <iostream>

#include "client/cpp/base/cuda.h"

namespace attnd::client {
namespace {

void AdviseMps(int gpu, const std::string& name, const v1::GetStatusResponse& status) {
  static std::atomic<bool> advised;
  const auto device = std::ranges::find(status.devices(), name, &v1::Device::name);
  if (advised || !(device->time_sliced() || cuda::IsTimeSliced(gpu)) || advised.exchange(true))
    return;
  std::cerr << absl::StrCat(
      "attnd shares ", name,
      " with this process without MPS, so the GPU switches between the two at every layer. Run "
      "`nvidia-cuda-mps-control -d`, and then start both again.\n");
}

}  // namespace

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
                                               const Budget& budget) {
  if (LeaseHandle() == 0) {
    ATTND_ASSIGN(Lease opened, LeaseOn(server_, budget));
    const std::lock_guard lock(mutex_);  // It ends before a lease that came second is closed.
    if (lease_ == nullptr) lease_ = own_lease_.emplace(std::move(opened)).state();
  }
  return gpu == TensorView::kHost ? ShareHost(lease_, bytes, budget)
                                  : ShareGpu(lease_, gpu, device, bytes, budget);
}

absl::StatusOr<std::shared_ptr<SharedMemory>> Sharing::Share(int gpu, const std::string& device,
                                                             int64_t bytes, const Budget& budget) {
  if (!MayShare(gpu, bytes)) return nullptr;
  const bool on_host = gpu == TensorView::kHost;
  ATTND_ASSIGN(const std::string name, NameOfGpu(*server_, gpu, device, budget));
  if (!on_host && name.empty()) return nullptr;
  ATTND_ASSIGN(const auto status, server_->Status(budget));
  // A socket that is not there only means that the server is on another machine.
  const absl::Status reached =
      on_host ? MayShareHost(status->regions(), bytes, budget) : absl::OkStatus();
  absl::StatusOr<SharedMemory> shared = reached.ok() ? TryShare(gpu, name, bytes, budget) : reached;
  if (shared.ok()) {
    if (!on_host) AdviseMps(gpu, name, *status);
    return std::make_shared<SharedMemory>(*std::move(shared));
  }
  const absl::Status& error = shared.status();
  // The socket at that path may be another server's, which does not know the lease either.
  if (absl::IsNotFound(error) && Lost(budget)) return error;
  ATTND_TRY(absl::IsCancelled(error) ? error : budget.Check());
  if (absl::IsUnavailable(error) && !IsDraining(error)) return nullptr;  // The call will retry.

  const std::lock_guard lock(mutex_);
  Refusal& refusal = refusals_[gpu];
  refusal.bytes = absl::IsResourceExhausted(error) ? bytes : 0;
  refusal.why = error;
  refusal.until = Now() + absl::Seconds(10);
  if (reached.ok() && !IsDraining(error) && !absl::IsNotFound(error) &&
      !std::exchange(refusal.reported, true)) {
    std::cerr << absl::StrCat("attnd shares no memory on ", on_host ? "the host" : name,
                              ", so calls are slower: ", error.message(), "\n");
  }
  return nullptr;
}

std::shared_ptr<SharedMemory> Sharing::ShareWithPeer(int gpu, const std::string& device,
                                                     int64_t bytes, const Budget& budget) {
  const absl::StatusOr<std::string> own = NameOfGpu(*server_, gpu, device, budget);
  if (!device.starts_with("cuda:") || !own.ok() || !own->empty()) return nullptr;
  absl::StatusOr<SharedMemory> shared = TryShare(gpu, device, bytes, budget);
  return shared.ok() ? std::make_shared<SharedMemory>(*std::move(shared)) : nullptr;
}

absl::Status Sharing::RefusalOn(int gpu) {
  if (!server_->settings()->options.regions) {
    return absl::FailedPreconditionError("the client was made with regions off");
  }
  const std::lock_guard lock(mutex_);
  return refusals_[gpu].why;
}

absl::StatusOr<SharedBuffer> Sharing::Expose(int gpu, const std::string& device, int64_t bytes,
                                             const Budget& budget) {
  ATTND_ASSIGN(const auto shared, Share(gpu, device, std::max<int64_t>(bytes, 1), budget));
  if (shared && gpu == TensorView::kHost) CopyOnFork(shared->memory.get(), shared->region.size());
  const std::lock_guard lock(mutex_);
  if (shared == nullptr) return SharedBuffer{.refusal = refusals_[gpu].why};
  std::erase_if(exposed_, [](const auto& each) { return each.expired(); });
  exposed_.push_back(shared);
  return SharedBuffer{shared->memory, shared};
}

std::shared_ptr<SharedMemory> Sharing::Holding(const TensorView& view) {
  std::unique_lock lock(mutex_);
  const auto exposed = exposed_;
  lock.unlock();  // This may come to hold the last pointer to one, and freeing that is a call.
  for (const auto& each : exposed) {
    std::shared_ptr<SharedMemory> shared = each.lock();
    if (shared == nullptr) continue;
    const uintptr_t offset =
        std::bit_cast<uintptr_t>(view.data) - std::bit_cast<uintptr_t>(shared->memory.get());
    const int64_t room = shared->region.size() - view.bytes();
    if (std::cmp_less_equal(offset, room) && offset % 16 == 0 && IsDense(view)) return shared;
  }
  return nullptr;
}

bool Sharing::Lost(const Budget& budget) {
  v1::RenewLeaseRequest request;
  request.set_lease(LeaseHandle());
  return request.lease() != 0 &&
         absl::IsNotFound(server_->Call<v1::Lease>("RenewLease", request, budget).status());
}

std::shared_ptr<LeaseState> Sharing::lease() {
  const std::lock_guard lock(mutex_);
  return lease_;
}

uint64_t Sharing::LeaseHandle() {
  const std::lock_guard lock(mutex_);
  return lease_ == nullptr ? 0 : lease_->handle();
}

}  // namespace attnd::client
