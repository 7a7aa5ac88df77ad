#include "attnd/lease.h"

#include <algorithm>
#include <utility>

#include "client/cpp/base/cuda.h"
#include "client/cpp/state/lease_state.h"
#include "client/cpp/state/sessions.h"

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
  absl::Time expiry = Now() + ttl_;
  for (Pause(period, stop); !stop.stop_requested(); Pause(period, stop)) {
    const auto renewed = connection().Call<v1::Lease>("RenewLease", request, Budget(options));
    const absl::Status& status = renewed.status();
    if (IsCacheLost(status) && absl::IsNotFound(status)) return End(status);
    {
      // What refuses connections may be a relay that comes back, so the renewals go on.
      const std::lock_guard lock(mutex_);
      refused_ = IsCacheLost(status) && Now() > expiry ? status : absl::OkStatus();
    }
    if (!status.ok()) continue;
    expiry = Now() + ttl_;
    FreeDropped(options);
    ExpireIdleSessions(connection());
  }
}

absl::Status LeaseState::Close(const CallOptions& options) {
  cuda::AwaitNotedWork();
  End(absl::NotFoundError("cache lost: the lease was closed"));
  v1::CloseLeaseRequest request;
  request.set_lease(handle_);
  return connection().Call<v1::CloseLeaseResponse>("CloseLease", request, Budget(options)).status();
}

absl::Status LeaseState::Free(Leased::Kind kind, std::span<const uint64_t> handles,
                              const CallOptions& options) const {
  if (kind == Leased::Kind::kBorrowed || absl::IsNotFound(status())) return absl::OkStatus();
  const auto call = [&](const char* method, const Message& request) {
    return connection().Call<v1::CloseLeaseResponse>(method, request, Budget(options)).status();
  };
  if (kind == Leased::Kind::kPool) {
    v1::DeletePoolRequest request;
    request.set_pool(handles[0]);
    return call("DeletePool", request);
  }
  if (kind == Leased::Kind::kSequence) {
    v1::ReleaseSequencesRequest request;
    request.mutable_sequences()->Assign(handles.begin(), handles.end());
    return call("ReleaseSequences", request);
  }
  cuda::AwaitNotedWork();
  if (kind == Leased::Kind::kWeight) {
    v1::ReleaseWeightsRequest request;
    request.add_weights(handles[0]);
    return call("ReleaseWeights", request);
  }
  v1::UnregisterRegionRequest request;
  request.set_region(handles[0]);
  return call("UnregisterRegion", request);
}

void LeaseState::Drop(Leased::Kind kind, std::span<const uint64_t> handles) {
  if (kind == Leased::Kind::kBorrowed) return;
  std::unique_lock lock(mutex_);
  if (dropped_.empty()) {
    lock.unlock();
    if (Free(kind, handles, kCleanupOptions).ok()) return;
    lock.lock();
  }
  dropped_.emplace_back(kind, std::vector(handles.begin(), handles.end()));
}

void LeaseState::FreeDropped(const CallOptions& options) {
  std::unique_lock lock(mutex_);
  while (!dropped_.empty()) {
    const auto [kind, handles] = dropped_.front();
    lock.unlock();
    const absl::Status status = Free(kind, handles, options);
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
  std::shared_ptr<LeaseState> state;
  // A lease whose answer was lost owns nothing, and expires.
  const auto open = [&](const Server& server, const Budget& own) -> absl::Status {
    v1::Lease lease;
    ATTND_TRY(server->Send("OpenLease", encoder, {lease}, own));
    state = std::make_shared<LeaseState>(Client(server), lease);
    return absl::OkStatus();
  };
  ATTND_TRY(client.server_set() != nullptr
                ? Offer(client, nullptr, budget, open)
                : Retry(budget, [&] { return open(client.connection(), budget); }));
  return Lease(state);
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
  ATTND_TRY(state_->origin().Check());
  StopRenewing();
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
  lease_->Drop(kind_, {&handle_, 1});
  lease_->connection().LetGo(handle_);
}

const std::string& Leased::address() const { return lease_->connection().address(); }

absl::Status Leased::Release(const CallOptions& options) {
  if (lease_ == nullptr) return absl::OkStatus();
  ATTND_TRY(lease_->Free(kind_, {&handle_, 1}, options));
  Disown();
  return absl::OkStatus();
}

}  // namespace attnd::client
