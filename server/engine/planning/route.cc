#include "server/engine/planning/route.h"

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace attnd::engine {

bool Route::AgreesWith(const Route& other) const {
  const auto agree = [](auto* a, auto* b) { return a == nullptr || b == nullptr || a == b; };
  return mapping == other.mapping && std::ranges::equal(kernels, other.kernels, agree);
}

// It has no tuned settings, since those were found for one call's shape.
Route Route::UnitedWith(const Route& other) const {
  Route united{.kernels = kernels, .mapping = mapping};
  for (size_t pass = 0; pass < kPhases.size(); ++pass) {
    if (other.kernels[pass] != nullptr) united.kernels[pass] = other.kernels[pass];
  }
  return united;
}

absl::StatusOr<int64_t> CheckPlanSize(const Problem& problem, const Tiling& tiling,
                                      scheduler::Phase phase) {
  const int64_t items = scheduler::CountItems(problem, tiling, phase);
  if (items <= scheduler::kMaxItems) return items;
  return Exhausted("the batch makes ", items, " work items, but a plan holds at most ",
                   scheduler::kMaxItems, ": use a smaller batch");
}

absl::StatusOr<int64_t> CheckPlanSizes(const Problem& problem, const Route& route) {
  int64_t total = 0;
  for (size_t pass = 0; pass < kPhases.size(); ++pass) {
    if (route.kernels[pass] == nullptr) continue;
    ATTND_ASSIGN(const int64_t items,
                 CheckPlanSize(problem, route.TilingFor(problem, pass), kPhases[pass]));
    total += items;
  }
  return total;
}

}  // namespace attnd::engine
