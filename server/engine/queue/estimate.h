// How long a call will take, roughly, which tells a short one from a long one, and that from a
// hang.
#pragma once

#include "server/engine/queue/job.h"

namespace attnd::engine {

struct TimeEstimate {
  Seconds whole{};
  Seconds shareable{};  // Spent waiting for weights, which calls that share a launch read once.
};

TimeEstimate Estimate(const DeviceInfo& device, const DeviceCall& call);
Seconds EstimateTuning(const DeviceInfo& device, const Problem& problem);
Seconds EstimateTuning(const DeviceInfo& device, const Projection& projection);
// `items` are those of the plan.
Seconds EstimateExplaining(const Problem& problem, const Tiling& tiling, int64_t items);

// Times that a working device stays far within. `appended` counts the problem's new tokens.
Seconds Allowance(const DeviceInfo& device, const Problem& problem, int64_t appended);
Seconds Allowance(const DeviceInfo& device, const Projection& projection);
Seconds AllowanceToMove(int64_t bytes);

}  // namespace attnd::engine
