// Limits on what clients can pile up.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "server/base/errors.h"

namespace attnd::store {

// Thread-safe. It must outlive its charges.
class Quota {
 public:
  // `unit` follows the limit in errors: "bytes of host regions".
  Quota(int64_t limit, std::string unit) : limit_(limit), unit_(std::move(unit)) {}

  int64_t limit() const { return limit_; }
  int64_t used() const { return used_; }

 private:
  friend class Charge;

  const int64_t limit_;
  const std::string unit_;
  std::atomic<int64_t> used_ = 0;
};

// One object's share of a quota, which it gives back when destroyed.
class Charge {
 public:
  explicit Charge(Quota& quota) : quota_(quota) {}
  Charge(Charge&& other) noexcept
      : quota_(other.quota_), amount_(std::exchange(other.amount_, 0)) {}
  ~Charge() { Remove(amount_); }

  int64_t amount() const { return amount_; }

  absl::Status Add(int64_t amount) {
    if (amount == 0) return absl::OkStatus();
    int64_t used = quota_.used_;
    do {
      if (amount > quota_.limit_ - used) {
        return Exhausted("the server keeps at most ", quota_.limit_, " ", quota_.unit_, ": ", used,
                         " are in use, and the call needs ", amount);
      }
    } while (!quota_.used_.compare_exchange_weak(used, used + amount));
    amount_ += amount;
    return absl::OkStatus();
  }

  void Remove(int64_t amount) {
    quota_.used_ -= amount;
    amount_ -= amount;
  }

 private:
  Quota& quota_;
  int64_t amount_ = 0;
};

}  // namespace attnd::store
