// Lets a long call's workers leave their task early, so that another call can have the device.
#pragma once

#include <atomic>
#include <chrono>

#include "kernels/api/backend.h"

namespace attnd::cpu {

// One call's use of its Turn, which it releases when destroyed. Without a Turn it never pauses.
class Preemption {
 public:
  explicit Preemption(const RunControl& control) : control_(control) {}
  Preemption(const Preemption&) = delete;
  Preemption& operator=(const Preemption&) = delete;
  ~Preemption() {
    if (control_.turn != nullptr) control_.turn->Release();
  }

  const RunControl& control() const { return control_; }
  // The time spent in AwaitTurn.
  Seconds waited() const { return waited_; }
  // Whether a worker has been told to pause since AwaitTurn, so that work may be left.
  bool paused() const { return paused_.load(std::memory_order_relaxed); }

  // Thread-safe. Once it has said so to one worker, it says so to all.
  bool ShouldPause() {
    if (!paused() && control_.turn != nullptr && control_.turn->Expired()) paused_ = true;
    return paused();
  }

  // Call while no worker is on the call. Blocks.
  absl::Status AwaitTurn() {
    paused_ = false;
    if (control_.turn == nullptr) return absl::OkStatus();
    const auto start = std::chrono::steady_clock::now();
    if (!control_.turn->Take(control_.stop)) return absl::CancelledError("stopped in the queue");
    waited_ += std::chrono::steady_clock::now() - start;
    return absl::OkStatus();
  }

 private:
  const RunControl& control_;
  std::atomic<bool> paused_ = false;
  Seconds waited_{};
};

}  // namespace attnd::cpu
