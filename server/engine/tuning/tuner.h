// Times the ways to run a batch or a projection, on random data that it makes on the device.
#pragma once

#include <span>
#include <vector>

#include "kernels/api/backend.h"
#include "server/engine/planning/route.h"
#include "server/engine/planning/tuned_setting.h"

namespace attnd::engine {

struct Candidate {
  Setting setting;
  Seconds kernel{};
};

struct TuneResult {
  TunedClass best;
  std::vector<Candidate> candidates;  // The default first.
};

// The memory that Tune takes. A projection also needs what devices/footprint.h counts.
int64_t BytesToTune(const Problem& problem);
int64_t BytesToTune(const Projection& projection);

// Blocks. `problem` has no masks, and all its sequences are in `phase`. `kernels` take it, and the
// first is the default. Kernel, tile, cut and mapping are chosen in turn.
absl::StatusOr<TuneResult> Tune(Device& device, const DeviceInfo& info,
                                std::span<const CheckedKernel* const> kernels, Problem problem,
                                scheduler::Phase phase, const RunControl& control);

// The same for a projection, whose kernel and order are chosen in turn.
absl::StatusOr<TuneResult> Tune(Device& device, const DeviceInfo& info,
                                std::span<const CheckedProjectionKernel* const> kernels,
                                const Projection& projection, const RunControl& control);

}  // namespace attnd::engine
