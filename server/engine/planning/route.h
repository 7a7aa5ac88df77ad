// The kernels and settings with which an attention problem runs on a device.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "server/engine/planning/checked_kernel.h"
#include "server/engine/planning/tuned_setting.h"
#include "server/scheduler/attention/scheduler.h"

namespace attnd::engine {

// A launch has at most two passes: decode, then prefill.
inline constexpr size_t kPasses = 2;

// How a problem runs on a device.
struct Route {
  // For each pass, and null where the problem has no such sequence. A problem with no queries at
  // all counts as decoding.
  std::array<const CheckedKernel*, kPasses> kernels{};
  std::array<const Setting*, kPasses> tuned{};  // Null for the kernel's defaults.
  scheduler::Mapping mapping = scheduler::Mapping::kAuto;
  Crossover crossover;

  // The sequences for which the pass's kernel was chosen.
  scheduler::Phase PhaseOf(size_t pass) const {
    return pass == 0 ? scheduler::Phase::Decode(crossover.queries)
                     : scheduler::Phase::Prefill(crossover.queries);
  }
  // The sequences that the pass runs, or nothing if it does not run. The second pass takes all of a
  // mixed batch if its kernel asks to, or is the first one's too.
  std::optional<scheduler::Phase> Runs(size_t pass) const;

  Tiling TilingFor(const Problem& problem, size_t pass) const {
    const Tiling tiling = kernels[pass]->kernel->TilingFor(problem);
    return tuned[pass] == nullptr ? tiling : tuned[pass]->Adjust(tiling, PhaseOf(pass));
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
  return phase.decodes() || !checked.kernel->for_decode();
}

// That of the first of `kernels` that would prefill the problem.
Crossover CrossoverAmong(std::span<const CheckedKernel> kernels, const Problem& problem);

// The number of work items, or RESOURCE_EXHAUSTED when a plan would be too large.
absl::StatusOr<int64_t> CheckPlanSize(const Problem& problem, const Tiling& tiling,
                                      scheduler::Phase phase);
absl::StatusOr<int64_t> CheckPlanSizes(const Problem& problem, const Route& route);

}  // namespace attnd::engine
