// Limits on what clients can pile up.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace attnd::store {

inline absl::Status PastLimit(int64_t limit, const std::string& unit, int64_t used,
                              int64_t needed) {
  return Exhausted("the server keeps at most ", limit, " ", unit, ": ", used,
                   " are in use, and the call needs ", needed);
}

// Thread-safe. It must outlive its charges.
class Quota {
 public:
  static constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

  // `unit` follows the limit in errors: "bytes of host regions". Its charges also count against
  // `whole`, unless that is null.
  Quota(int64_t limit, std::string unit, Quota* whole = nullptr)
      : limit_(limit), unit_(std::move(unit)), whole_(whole) {}

  int64_t limit() const { return limit_; }
  int64_t used() const { return used_; }
  // What is in use stays, even past the new limit.
  void set_limit(int64_t limit) { limit_ = limit; }

 private:
  friend class Charge;

  absl::Status Take(int64_t amount) {
    const int64_t limit = limit_;
    int64_t used = used_;
    do {
      if (amount > limit - used) return PastLimit(limit, unit_, used, amount);
    } while (!used_.compare_exchange_weak(used, used + amount));
    absl::Status taken = whole_ == nullptr ? absl::OkStatus() : whole_->Take(amount);
    if (!taken.ok()) used_ -= amount;
    return taken;
  }

  void Give(int64_t amount) {
    used_ -= amount;
    if (whole_ != nullptr) whole_->Give(amount);
  }

  std::atomic<int64_t> limit_;
  const std::string unit_;
  Quota* const whole_;
  std::atomic<int64_t> used_ = 0;
};

// All state counts twice: against its owner's quota, and against the server's for its kind.
struct Budget {
  Quota& own;
  Quota& shared;
};

// One object's share of a budget, which it gives back when destroyed.
class Charge {
 public:
  explicit Charge(const Budget& budget) : budget_(budget) {}
  Charge(Charge&& other) noexcept
      : budget_(other.budget_), amount_(std::exchange(other.amount_, 0)) {}
  ~Charge() { Remove(amount_); }

  const Budget& budget() const { return budget_; }
  int64_t amount() const { return amount_; }

  absl::Status Add(int64_t amount) {
    if (amount == 0) return absl::OkStatus();
    ATTND_TRY(budget_.own.Take(amount));
    absl::Status taken = budget_.shared.Take(amount);
    if (taken.ok()) {
      amount_ += amount;
    } else {
      budget_.own.Give(amount);
    }
    return taken;
  }

  void Remove(int64_t amount) {
    budget_.shared.Give(amount);
    budget_.own.Give(amount);
    amount_ -= amount;
  }

 private:
  const Budget budget_;
  int64_t amount_ = 0;
};

}  // namespace attnd::store
