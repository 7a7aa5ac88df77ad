#include "attnd/placer.h"

#include "client/cpp/state/sharing.h"

namespace attnd::client {

Placer::~Placer() {
  for (const auto& weight : weights_) {
    const auto lease = weight.lock();
    if (lease != nullptr && lease->status().ok()) lease->Close(kCleanupOptions).IgnoreError();
  }
}

std::shared_ptr<const Pool> Placer::Keep(Lease lease, Pool pool) {
  // The lease ends first, so that what it owns needs no calls to free it.
  struct Owned {
    Pool pool;
    Lease lease;
  };
  lease.state()->NumberSeparately();
  const std::lock_guard lock(mutex_);
  home_ = lease.client().connection();
  const auto owned = std::make_shared<Owned>(Owned{std::move(pool), std::move(lease)});
  return {owned, &owned->pool};
}

absl::StatusOr<std::shared_ptr<const Pool>> Placer::CreatePool(const v1::PoolSpec& spec,
                                                               const CallOptions& options) {
  ATTND_TRY(SettingsOf(client_)->origin.Check());
  std::unique_lock lock(mutex_);
  std::erase_if(weights_, [](const auto& weight) { return weight.expired(); });
  const Server near = weights_.empty() ? nullptr : home_;
  lock.unlock();
  std::shared_ptr<const Pool> made;
  const auto create = [&](const Server& server, const Budget& budget) -> absl::Status {
    ATTND_ASSIGN(Lease lease, LeaseOn(server, budget));
    ATTND_ASSIGN(Pool pool, Pool::Create(lease, spec, budget.Left()));
    made = Keep(std::move(lease), std::move(pool));
    return absl::OkStatus();
  };
  ATTND_TRY(Offer(client_, near, Budget::Stateless(options), create));
  return made;
}

absl::StatusOr<std::shared_ptr<const Pool>> Placer::OpenPool(uint64_t handle,
                                                             const CallOptions& options) {
  const auto open = [&](const Server& server,
                        const Budget& budget) -> absl::StatusOr<std::shared_ptr<const Pool>> {
    // A draining server gives no lease, which matters only if it has the pool.
    v1::InspectPoolRequest request;
    request.set_pool(handle);
    ATTND_TRY(server->Call<v1::Pool>("InspectPool", request, budget).status());
    ATTND_ASSIGN(Lease lease, LeaseOn(server, budget));
    ATTND_ASSIGN(Pool pool, Pool::Borrow(lease, handle, budget.Left()));
    return Keep(std::move(lease), std::move(pool));
  };
  return Route(client_, handle, Budget::Stateless(options), open);
}

absl::StatusOr<std::shared_ptr<const Weight>> Placer::Upload(const v1::WeightSpec& spec,
                                                             std::span<const TensorView> tensors,
                                                             const CallOptions& options) {
  struct Owned {
    std::shared_ptr<Lease> lease;
    Weight weight;
  };
  ATTND_TRY(SettingsOf(client_)->origin.Check());
  std::shared_ptr<Owned> owned;
  const auto upload = [&](const std::shared_ptr<Lease>& lease,
                          const Budget& budget) -> absl::Status {
    const Server& server = lease->client().connection();
    v1::WeightSpec placed = spec;
    if (spec.device().empty() && !tensors.empty()) {
      ATTND_ASSIGN(*placed.mutable_device(), NameOfGpu(*server, tensors[0].gpu, "", budget));
    }
    ATTND_ASSIGN(Weight weight, Weight::UploadViews(*lease, placed, tensors, budget.Left()));
    owned = std::make_shared<Owned>(Owned{lease, std::move(weight)});
    std::shared_ptr<Lease> last = lease;  // Closing the one before must not hold the lock.
    const std::lock_guard lock(mutex_);
    home_ = server;
    lease_.swap(last);
    std::erase_if(weights_, [](const auto& each) { return each.expired(); });
    weights_.emplace_back(std::shared_ptr<Lease>(owned, lease.get()));
    return absl::OkStatus();
  };

  std::unique_lock lock(mutex_);
  const Server home = home_;
  const std::shared_ptr<Lease> lease = lease_;
  lock.unlock();
  const Budget whole = Budget::Stateless(options);
  absl::Status status = absl::UnavailableError("");
  if (lease != nullptr && lease->client().connection() == home) status = upload(lease, whole);
  if (absl::IsUnavailable(status) || IsCacheLost(status)) {
    status = Offer(client_, home, whole,
                   [&](const Server& server, const Budget& budget) -> absl::Status {
                     ATTND_ASSIGN(Lease fresh, LeaseOn(server, budget));
                     return upload(std::make_shared<Lease>(std::move(fresh)), whole);
                   });
  }
  ATTND_TRY(status);
  return std::shared_ptr<const Weight>(owned, &owned->weight);
}

}  // namespace attnd::client
