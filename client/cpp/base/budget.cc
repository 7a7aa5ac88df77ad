#include "client/cpp/base/budget.h"

#include <algorithm>
#include <condition_variable>
#include <random>

#include <poll.h>

namespace attnd::client {
namespace {

absl::Status Stopped() { return absl::CancelledError("the call was cancelled by its caller"); }

// The code stays UNAVAILABLE, since what refused may have been a relay, and a write is in doubt.
absl::Status FinalError(const absl::Status& status, const Budget& budget) {
  const bool lost = budget.on_state && Has(ErrorTag::kGone, status) && !IsCacheLost(status);
  return lost ? Reworded("cache lost: ", status) : status;
}

}  // namespace

CallOptions Budget::Left() const {
  CallOptions left = static_cast<const CallOptions&>(*this);
  left.timeout = deadline - Now();
  return left;
}

Budget Budget::Once() const {
  Budget once = *this;
  once.reconnect_for = absl::ZeroDuration();
  return once;
}

absl::Status Budget::Check() const {
  if (stop.stop_requested()) return Stopped();
  if (Now() < deadline) return absl::OkStatus();
  return absl::DeadlineExceededError("no answer came within the call's timeout");
}

absl::StatusOr<bool> Budget::Await(int descriptor, int16_t events, absl::Time until) const {
  for (pollfd ready = {.fd = descriptor, .events = events};;) {
    ATTND_TRY(Check());
    const absl::Duration left = std::min(until, deadline) - Now();
    const timespec slice = absl::ToTimespec(std::clamp(left, absl::ZeroDuration(), kSlice));
    if (ppoll(&ready, 1, &slice, nullptr) > 0) return true;
    if (interrupted && interrupted()) return Stopped();
    if (Now() >= until) return false;
  }
}

// Not from a seeded generator, which would give forked processes the same numbers.
uint64_t RandomId() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>(1)(source);
}

void Pause(absl::Duration duration, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, absl::ToChronoNanoseconds(duration),
                                         [] { return false; });
}

absl::Status Retry(const Budget& budget, absl::FunctionRef<absl::Status()> attempt) {
  const absl::Time start = Now();
  absl::Time lost_at = absl::InfiniteFuture();
  absl::Status failure;
  for (int count = 0;; ++count) {
    absl::Status status = attempt();
    if (status.ok() || Has(ErrorTag::kFinal, status)) return status;
    const bool lost = absl::IsUnavailable(status) && !IsBusy(status);
    if ((!lost && !IsBusy(status)) || (budget.on_state && IsDraining(status))) return status;
    // A full queue at the end is no refusal if an earlier attempt may have landed.
    if (absl::IsUnavailable(status) || !budget.on_state || !absl::IsUnavailable(failure)) {
      failure = status;
    }
    const absl::Time now = Now();
    lost_at = lost ? std::min(lost_at, now) : absl::InfiniteFuture();
    const absl::Time end = lost ? lost_at + budget.reconnect_for : start + budget.retry_for;
    const absl::Duration pause =
        absl::Microseconds(1000 + RandomId() % 2000) * (1 << std::min(count, lost ? 5 : 8));
    if (now + pause >= std::min(end, budget.deadline)) {
      return lost ? FinalError(status, budget) : failure;
    }
    ATTND_TRY(budget.Await(-1, 0, now + pause).status());
  }
}

}  // namespace attnd::client
