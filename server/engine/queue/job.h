// A call on its way through a device.
#pragma once

#include <chrono>
#include <stop_token>

#include "server/engine/queue/estimate.h"
#include "server/engine/queue/report.h"
#include "server/engine/queue/work.h"
#include "server/scheduler/fairness/fair_share.h"

namespace attnd::engine {

using Clock = std::chrono::steady_clock;
using scheduler::IdentityKey;

// What its work points to is borrowed until `done`, which is called exactly once, on any thread.
struct DeviceCall {
  Work work;
  std::stop_token stop;
  Done done;
  IdentityKey identity = nullptr;  // It is charged for the device's time.
};

struct Job {
  DeviceCall call;
  TimeEstimate estimate;
  Clock::time_point submitted;
  uint64_t serial = 0;                       // Of a long call.
  absl::StatusOr<Report> result = Report();  // Set by its launch.
};

// Whether a short call may run on the thread that hands it in, which saves waking another.
// kWaiting is a thread that has nothing else to do, however long the call is.
enum class Thread : uint8_t { kAny, kOther, kWaiting };

}  // namespace attnd::engine
