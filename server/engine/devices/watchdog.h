// Times the calls that are on one device, and tells a hung one from a slow one.
//
// A call that passes its limit is asked to stop. A device that is only slow obeys, and one that is
// still at it after the same time again has hung.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "kernels/api/backend.h"

namespace attnd::engine {

// All methods are thread-safe.
class Watchdog {
 public:
  // One call, for as long as the object lasts.
  class Watch {
   public:
    // `allowance` is added to the limit of this call, and of all that may be waiting for it.
    Watch(Watchdog& watchdog, Seconds allowance);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    // The watchdog requests it once the call is past its limit. Others may too.
    std::stop_source& stop() { return stop_; }
    Seconds limit() const;
    // No time counts while the call is paused, as it is when it waits for its turn.
    void set_paused(bool paused) { paused_ = paused; }

   private:
    friend class Watchdog;

    Watchdog& watchdog_;
    const Seconds own_allowance_;
    Seconds allowance_;
    Seconds elapsed_{};
    std::atomic<bool> paused_ = false;
    std::stop_source stop_;
  };

  // With a `limit` of 0, no call is ever late.
  explicit Watchdog(Seconds limit) : limit_(limit) {}

  // From now on it calls `probe` a few times a second, which may block, and hung(time) for a call
  // that has hung, which may not.
  void Start(std::function<void()> probe, std::function<void(Seconds)> hung);

 private:
  // Returns how long a hung call has run, or 0.
  Seconds Advance(Seconds time);
  void StopLateCalls();

  const Seconds limit_;
  mutable std::mutex mutex_;  // Guards the watches' times too.
  std::vector<Watch*> watches_;
  // The clock never enters the device, where it could be caught by the hang that it looks for.
  std::jthread clock_;
  std::jthread prober_;
};

}  // namespace attnd::engine
