// Rough times of calls. They tell a short call from a long one, and a long one from a hang.
#pragma once

#include "server/engine/queue/work.h"

namespace attnd::engine {

struct TimeEstimate {
  Seconds whole{};
  Seconds shareable{};  // Spent waiting for weights, which calls that share a launch read once.

  // What the call adds to a launch that it joins.
  Seconds marginal() const { return whole - shareable; }
};

TimeEstimate Estimate(const DeviceInfo& device, const Work& work);
Seconds EstimateTuning(const DeviceInfo& device, const Problem& problem);
Seconds EstimateTuning(const DeviceInfo& device, const Projection& projection);
// `items` are those of the plan.
Seconds EstimateExplaining(const Problem& problem, const Tiling& tiling, int64_t items);

// Times that a working device stays far within.
Seconds Allowance(const DeviceInfo& device, const Operation& operation);
Seconds AllowanceToMove(int64_t bytes);

}  // namespace attnd::engine
