// Bounds the bytes that calls hold from their arrival until their response has been sent.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

#include <prometheus/gauge.h>

#include "absl/status/status.h"
#include "kernels/api/backend.h"

namespace attnd::engine {

// A refusal has this payload when the same call can succeed once others have ended.
inline constexpr const char* kBusy = "attnd-busy";

// All methods are thread-safe.
class Admission {
 public:
  // One call's share, which it gives back when destroyed.
  class Reservation {
   public:
    explicit Reservation(Admission& admission) : admission_(admission) {}
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation();

    // RESOURCE_EXHAUSTED when the bytes do not fit, and UNAVAILABLE for a new call once draining.
    // Never blocks.
    absl::Status Add(int64_t bytes);

   private:
    Admission& admission_;
    int64_t bytes_ = 0;
  };

  Admission(int64_t limit_bytes, prometheus::Gauge& gauge) : limit_(limit_bytes), gauge_(gauge) {}

  int64_t limit_bytes() const { return limit_; }
  int64_t held_bytes() const;

  // Refuses new calls, and waits for the admitted ones to end. Returns whether they did in time.
  bool Drain(Seconds grace);

 private:
  const int64_t limit_;
  prometheus::Gauge& gauge_;
  mutable std::mutex mutex_;
  std::condition_variable emptied_;
  int64_t held_ = 0;
  bool draining_ = false;
};

}  // namespace attnd::engine
