// Lets workers wait for the few microseconds that another needs to finish a piece of shared work.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "kernels/base/spin.h"

namespace attnd::cpu {

// std::atomic::wait would not do: it yields, which on a busy core costs a time slice. Thread-safe.
class Waiters {
 public:
  // `ready` reads sequentially consistent atomics. Whoever makes it true calls Notify afterwards.
  template <typename Ready>
  void Await(const Ready& ready) {
    // About what going to sleep and being woken takes.
    constexpr std::chrono::microseconds kLongestSpin(50);
    if (ready() || ThisThreadsSpinner().Until(ready, kLongestSpin)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  void Notify() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace attnd::cpu
