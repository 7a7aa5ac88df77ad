#include "server/engine/signal_watcher.h"

namespace attnd::engine {
namespace {

// A client's layer takes some hundreds of microseconds, and a sleep overshoots by fifty or more. So
// the watcher spins for this long after an arrival, and only then sleeps between polls.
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
  Clock::time_point last_arrival;
  while (!closing.stop_requested()) {
    {
      std::unique_lock lock(mutex_);
      const auto arrival = [this] { return !arrived_.empty(); };
      if (waits.empty()) {
        posted_.wait(lock, closing, arrival);
      } else if (Clock::now() > last_arrival + kSpin) {
        posted_.wait_for(lock, closing, kPause, arrival);
      }
      if (arrival()) last_arrival = Clock::now();
      waits.splice(waits.end(), arrived_);
    }
    const Thread thread = waits.size() == 1 ? Thread::kAny : Thread::kOther;
    waits.remove_if([thread](const Wait& wait) { return Poll(wait, thread); });
    std::this_thread::yield();
  }
}

}  // namespace attnd::engine
