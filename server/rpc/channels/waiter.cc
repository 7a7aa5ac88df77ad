#include "server/rpc/channels/waiter.h"

#include <algorithm>

#include "dataplane/doorbell.h"
#include "kernels/base/spin.h"
#include "kernels/base/status_macros.h"

namespace attnd::rpc {

absl::Status ChannelWaiter::BeginWork(double seconds) {
  if (!(seconds >= 0)) return Invalid("wait_seconds is ", seconds, ", but must not be negative");
  limit_ = seconds == 0 ? Seconds::max() : Seconds(seconds);
  return absl::OkStatus();
}

bool ChannelWaiter::Poll(absl::FunctionRef<bool()> ready, bool on_stream) const {
  constexpr int kTimesOnStream = 20;
  return on_stream ? ThisThreadsSpinner().Until(ready, kTimesOnStream * terms_.poll)
                   : ThisThreadsSpinner().YieldingUntil(ready, terms_.poll);
}

absl::Status ChannelWaiter::Sleep(absl::FunctionRef<bool()> ready, bool on_stream,
                                  absl::FunctionRef<int64_t()> held) const {
  constexpr int64_t kManyBytes = 64 << 10;
  using std::chrono::milliseconds;
  const auto start = engine::Clock::now();
  auto held_since = engine::Clock::time_point::max();
  bool came = false;
  const auto holds = [&] { return came = came || ready(); };
  for (auto now = start; !holds(); now = engine::Clock::now()) {
    ATTND_TRY(CheckOpen());
    if (limit_ && now - start > *limit_) {
      return absl::DeadlineExceededError(
          absl::StrCat("the server has waited ", limit_->count(), " s for the step to go on"));
    }
    if (limit_ && terms_.lease->Quiet(now)) {
      return absl::DeadlineExceededError("the client has stopped renewing its lease");
    }
    if (held() > kManyBytes) {
      held_since = std::min(held_since, now);
      if (now - held_since > terms_.stall_limit) {
        return absl::UnavailableError(
            "the request or its tensors stopped arriving, for longer than --stall-seconds");
      }
    }
    const milliseconds between_looks(limit_ ? 10 : 500);
    end_.Sleep([&] { return holds() || stop_.stop_requested(); },
               on_stream ? dataplane::NapAfter(now - start) : between_looks);
  }
  return absl::OkStatus();
}

absl::Status ChannelWaiter::CheckOpen() const {
  if (stop_.stop_requested()) return absl::UnavailableError("the channel's stream has ended");
  return terms_.services.engine.store().leases().OwnerOf(terms_.lease_handle).status();
}

}  // namespace attnd::rpc
