// The kernels and settings with which an attention problem runs on a device.
#pragma once

#include <array>

#include "absl/status/statusor.h"
#include "server/engine/planning/checked_kernel.h"
#include "server/engine/planning/tuned_setting.h"
#include "server/scheduler/attention/scheduler.h"

namespace attnd::engine {

// A launch has at most one pass of each of these.
inline constexpr std::array kPhases = {scheduler::Phase::kDecode, scheduler::Phase::kPrefill};

// How a problem runs on a device.
struct Route {
  // Parallel to kPhases, and null where the problem has no such sequence. A problem with no queries
  // at all counts as decoding.
  std::array<const CheckedKernel*, kPhases.size()> kernels{};
  std::array<const Setting*, kPhases.size()> tuned{};  // Null for the kernel's defaults.
  scheduler::Mapping mapping = scheduler::Mapping::kAuto;

  Tiling TilingFor(const Problem& problem, size_t pass) const {
    const Tiling tiling = kernels[pass]->kernel->TilingFor(problem);
    return tuned[pass] == nullptr ? tiling : tuned[pass]->Adjust(tiling);
  }
  scheduler::Mapping MappingOf(size_t pass) const {
    const bool free = mapping == scheduler::Mapping::kAuto && tuned[pass] != nullptr;
    return free ? tuned[pass]->mapping : mapping;
  }
  // Whether calls with the two routes can share a launch, and the route of that launch.
  bool AgreesWith(const Route& other) const;
  Route UnitedWith(const Route& other) const;
};

// Whether the kernel is a candidate for that phase when the caller names none.
inline bool Suits(const CheckedKernel& checked, scheduler::Phase phase) {
  return phase == scheduler::Phase::kDecode || !checked.kernel->for_decode();
}

// The number of work items, or RESOURCE_EXHAUSTED when a plan would be too large.
absl::StatusOr<int64_t> CheckPlanSize(const Problem& problem, const Tiling& tiling,
                                      scheduler::Phase phase);
absl::StatusOr<int64_t> CheckPlanSizes(const Problem& problem, const Route& route);

}  // namespace attnd::engine
