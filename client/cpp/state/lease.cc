#include "attnd/lease.h"

#include <algorithm>
#include <utility>

#include "client/cpp/state/lease_state.h"
#include "client/cpp/transport/servers.h"

namespace attnd::client {

absl::Status LeaseState::status() const {
  if (origin().inherited()) return origin().Check();
  const std::lock_guard lock(mutex_);
  return ended_.ok() ? refused_ : ended_;
}

void LeaseState::End(absl::Status why) {
  const std::lock_guard lock(mutex_);
  ended_.Update(std::move(why));
}

void LeaseState::Keep(const std::stop_token& stop) {
  v1::RenewLeaseRequest request;
  request.set_lease(handle_);
  // Two renewals in a row may fail, and the lease still lives.
  const absl::Duration period = std::min(ttl_ / 4, absl::Seconds(5));
  const CallOptions options = {.timeout = std::max(period, absl::Seconds(1)), .stop = stop};
  absl::Time expiry = absl::Now() + ttl_;
  for (Pause(period, stop); !stop.stop_requested(); Pause(period, stop)) {
    const auto renewed = connection().Call<v1::Lease>("RenewLease", request, Budget(options));
    const absl::Status& status = renewed.status();
    if (IsCacheLost(status) && absl::IsNotFound(status)) return End(status);
    {
      // What refuses connections may be a relay that comes back, so the renewals go on.
      const std::lock_guard lock(mutex_);
      refused_ = IsCacheLost(status) && absl::Now() > expiry ? status : absl::OkStatus();
    }
    if (!status.ok()) continue;
    expiry = absl::Now() + ttl_;
    FreeDropped(options);
  }
}

absl::Status LeaseState::Close(const CallOptions& options) {
  End(absl::NotFoundError("cache lost: the lease was closed"));
  v1::CloseLeaseRequest request;
  request.set_lease(handle_);
  return connection().Call<v1::CloseLeaseResponse>("CloseLease", request, Budget(options)).status();
}

absl::Status LeaseState::Free(Leased::Kind kind, uint64_t handle,
                              const CallOptions& options) const {
  if (kind == Leased::Kind::kBorrowed || absl::IsNotFound(status())) return absl::OkStatus();
  const Budget budget(options);
  if (kind == Leased::Kind::kPool) {
    v1::DeletePoolRequest request;
    request.set_pool(handle);
    return connection().Call<v1::DeletePoolResponse>("DeletePool", request, budget).status();
  }
  if (kind == Leased::Kind::kSequence) {
    v1::ReleaseSequencesRequest request;
    request.add_sequences(handle);
    v1::ReleaseSequencesResponse response;
    return connection().Call("ReleaseSequences", request, response, budget);
  }
  if (kind == Leased::Kind::kWeight) {
    v1::ReleaseWeightsRequest request;
    request.add_weights(handle);
    v1::ReleaseWeightsResponse response;
    return connection().Call("ReleaseWeights", request, response, budget);
  }
  v1::UnregisterRegionRequest request;
  request.set_region(handle);
  v1::UnregisterRegionResponse response;
  return connection().Call("UnregisterRegion", request, response, budget);
}

void LeaseState::Drop(Leased::Kind kind, uint64_t handle) {
  if (kind == Leased::Kind::kBorrowed) return;
  std::unique_lock lock(mutex_);
  if (dropped_.empty()) {
    lock.unlock();
    if (Free(kind, handle, kCleanupOptions).ok()) return;
    lock.lock();
  }
  dropped_.emplace_back(kind, handle);
}

void LeaseState::FreeDropped(const CallOptions& options) {
  std::unique_lock lock(mutex_);
  while (!dropped_.empty()) {
    const auto [kind, handle] = dropped_.front();
    lock.unlock();
    const absl::Status status = Free(kind, handle, options);
    if (IsInDoubt(status) || IsBusy(status)) return;
    lock.lock();
    dropped_.pop_front();
  }
}

absl::StatusOr<Lease> Lease::Open(const Client& client, absl::Duration ttl,
                                  const CallOptions& options) {
  v1::OpenLeaseRequest request;
  request.set_ttl_seconds(absl::ToDoubleSeconds(ttl));
  Encoder encoder;
  encoder.AddFields(request);
  const Budget budget = Budget::Stateless(options);
  Client server = client;
  v1::Lease lease;
  // A lease whose answer was lost owns nothing, and expires.
  absl::Status status = Retry(budget, [&] {
    if (client.server_set() != nullptr) {
      const auto next = FindServers(client, ServerSet::Want::kNext, budget);
      if (!next.ok()) return next.status();
      server = next->front();
    }
    return server.connection()->Send("OpenLease", encoder, lease, budget);
  });
  if (!status.ok()) return status;
  return Lease(std::make_shared<LeaseState>(server, lease));
}

Lease::Lease(std::shared_ptr<LeaseState> state)
    : state_(std::move(state)),
      renewer_([state = state_](const std::stop_token& stop) { state->Keep(stop); }) {}

Lease& Lease::operator=(Lease&& other) noexcept {
  Lease taken(std::move(other));
  state_.swap(taken.state_);
  renewer_.swap(taken.renewer_);
  return *this;
}

Lease::~Lease() {
  if (!renewer_.joinable()) return;
  if (state_->origin().inherited()) {
    Abandon(std::move(renewer_));
  } else {
    Close(kCleanupOptions).IgnoreError();
  }
}

uint64_t Lease::handle() const { return state_->handle(); }

const Client& Lease::client() const { return state_->client(); }

absl::Status Lease::status() const { return state_->status(); }

absl::Status Lease::Close(const CallOptions& options) {
  if (absl::Status status = state_->origin().Check(); !status.ok()) return status;
  renewer_ = {};
  return state_->Close(options);
}

Leased::Leased(std::shared_ptr<LeaseState> lease, Kind kind, uint64_t handle)
    : lease_(std::move(lease)), kind_(kind), handle_(handle) {
  lease_->connection().Hold(handle_);
}

Leased::Leased(Leased&& other) noexcept
    : lease_(std::move(other.lease_)),
      kind_(std::exchange(other.kind_, Kind::kBorrowed)),
      handle_(std::exchange(other.handle_, 0)) {}

Leased& Leased::operator=(Leased&& other) noexcept {
  Leased taken(std::move(other));
  lease_.swap(taken.lease_);
  std::swap(kind_, taken.kind_);
  std::swap(handle_, taken.handle_);
  return *this;
}

Leased::~Leased() {
  if (lease_ == nullptr || lease_->origin().inherited()) return;
  lease_->Drop(kind_, handle_);
  lease_->connection().LetGo(handle_);
}

absl::Status Leased::Release(const CallOptions& options) {
  if (lease_ == nullptr) return absl::OkStatus();
  absl::Status status = lease_->Free(kind_, handle_, options);
  if (status.ok()) Disown();
  return status;
}

}  // namespace attnd::client
