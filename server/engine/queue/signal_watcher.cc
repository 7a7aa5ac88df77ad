#include "server/engine/queue/signal_watcher.h"

#include "kernels/base/spin.h"

namespace attnd::engine {
namespace {

// A client's layer takes some hundreds of microseconds, and a sleep overshoots by fifty or more. So
// the watcher spins for this long after an arrival, if it has a core to itself, and only then
// sleeps between polls.
constexpr std::chrono::milliseconds kSpin(2);
constexpr std::chrono::microseconds kPause(200);

}  // namespace

SignalWatcher::SignalWatcher()
    : thread_([this](const std::stop_token& closing) { Work(closing); }) {}

bool SignalWatcher::Poll(const Wait& wait, Thread thread) {
  const absl::StatusOr<bool> ready = wait.stop.stop_requested()
                                         ? absl::CancelledError("stopped before the event")
                                         : wait.signal->Ready();
  if (ready.ok() && !*ready) return false;
  wait.next(ready.status(), thread);
  return true;
}

void SignalWatcher::After(const Signal& signal, const std::stop_token& stop, Thread thread,
                          Next next) {
  Wait wait{&signal, stop, std::move(next)};
  if (Poll(wait, thread)) return;
  const std::lock_guard lock(mutex_);
  arrived_.push_back(std::move(wait));
  posted_.notify_one();
}

void SignalWatcher::Work(const std::stop_token& closing) {
  std::list<Wait> waits;
  const auto arrival = [this] { return !arrived_.empty(); };
  Clock::time_point last_arrival;
  // Whether a wait has ended or a new one has arrived. Callbacks run later, outside the spin.
  const auto changed = [&] {
    if (const std::lock_guard lock(mutex_); arrival()) return true;
    return std::ranges::any_of(waits, [](const Wait& wait) {
      return wait.stop.stop_requested() || wait.signal->Ready().value_or(true);
    });
  };
  while (!closing.stop_requested()) {
    const bool due =
        !waits.empty() && ThisThreadsSpinner().Until(changed, last_arrival + kSpin - Clock::now());
    {
      std::unique_lock lock(mutex_);
      if (waits.empty()) {
        posted_.wait(lock, closing, arrival);
      } else if (!due) {
        posted_.wait_for(lock, closing, kPause, arrival);
      }
      if (arrival()) last_arrival = Clock::now();
      waits.splice(waits.end(), arrived_);
    }
    const Thread thread = waits.size() == 1 ? Thread::kAny : Thread::kOther;
    waits.remove_if([thread](const Wait& wait) { return Poll(wait, thread); });
  }
}

}  // namespace attnd::engine
