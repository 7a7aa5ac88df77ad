// What owns a client's state, and ends when the client goes quiet.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "server/store/leases/identity.h"

namespace attnd::store {

using Clock = std::chrono::steady_clock;
using Handle = uint64_t;

// `kind` is "lease", "pool", "sequence", "weight" or "region".
inline absl::Status Lost(const char* kind, Handle handle) {
  return absl::NotFoundError(
      absl::StrCat("cache lost: ", kind, " ", handle,
                   " was released, its lease has ended, or the server has restarted"));
}

// Thread-safe.
class Lease {
 public:
  Lease(Identity& owner, Clock::duration ttl) : owner_(owner), ttl_(ttl) {}

  Identity& owner() const { return owner_; }
  Clock::duration ttl() const { return ttl_; }
  void Renew() { used_ = Clock::now(); }

  // Does not count `lost` of the time since its last use.
  void Forgive(Clock::duration lost, Clock::time_point now) {
    Clock::time_point used = used_;
    // If this fails, it has just been renewed.
    used_.compare_exchange_strong(used, used + std::min(lost, std::max(now - used, {})));
  }

  // A lease does not expire between these two.
  void BeginCall() { ++calls_; }
  void EndCall() {
    Renew();
    --calls_;
  }

  // Whether it would have expired but for its calls.
  bool Quiet(Clock::time_point now) const { return now > used_.load() + ttl_; }

  // The earliest time at which it can expire.
  Clock::time_point Deadline(Clock::time_point now) const {
    return (calls_ > 0 ? now : used_.load()) + ttl_;
  }

 private:
  Identity& owner_;
  const Clock::duration ttl_;
  std::atomic<Clock::time_point> used_ = Clock::now();
  std::atomic<int> calls_ = 0;
};

// Keeps a lease from expiring, and renews it when destroyed.
class LeaseHold {
 public:
  explicit LeaseHold(std::shared_ptr<Lease> lease) : lease_(std::move(lease)) {
    lease_->BeginCall();
  }
  LeaseHold(LeaseHold&&) noexcept = default;
  ~LeaseHold() {
    if (lease_ != nullptr) lease_->EndCall();
  }

 private:
  std::shared_ptr<Lease> lease_;
};

}  // namespace attnd::store
