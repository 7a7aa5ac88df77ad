// Polls before a thread sleeps, but only while it has a core to itself.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace attnd {

// On a shared core, a thread that polls uses up its time slice and then misses its event by the
// other's whole slice, and so does one that yields. A thread that sleeps is woken at once. So a
// thread that finds that it lost its core stops polling, for a hundred times as long as it lost.
//
// For one thread.
template <typename Clock>
class Spinner {
 public:
  using Duration = typename Clock::duration;

  // Returns true once ready() does, and false when the caller should sleep instead.
  template <typename Ready>
  bool Until(const Ready& ready, Duration limit) {
    auto last = Clock::now();
    if (last < resting_until_) return ready();
    for (const auto end = last + limit;;) {
      const bool done = ready();
      const auto now = Clock::now();
      if (now - last > kLostCore) {
        resting_until_ = now + std::min<Duration>((now - last) * kRestFactor, kLongestRest);
        return done;
      }
      if (done || now >= end) return done;
      last = now;
#ifdef __x86_64__
      __builtin_ia32_pause();  // The other thread of this core may be the one that is waited for.
#endif
    }
  }

  // The same, for a peer that is often woken on this very core, so it yields between polls. A
  // spinner that is resting polls once, and so never gives away a time slice.
  template <typename Ready>
  bool YieldingUntil(const Ready& ready, Duration limit) {
    bool polled = false;
    const auto again = [&] {
      if (std::exchange(polled, true)) std::this_thread::yield();
      return ready();
    };
    return Until(again, limit);
  }

 private:
  // More than an interrupt takes, and less than a time slice.
  static constexpr std::chrono::microseconds kLostCore{500};
  static constexpr int kRestFactor = 100;
  static constexpr std::chrono::seconds kLongestRest{1};

  typename Clock::time_point resting_until_;
};

inline Spinner<std::chrono::steady_clock>& ThisThreadsSpinner() {
  thread_local Spinner<std::chrono::steady_clock> spinner;
  return spinner;
}

}  // namespace attnd
