#include "server/engine/queue/job.h"

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace attnd::engine {

absl::Status OnlyDisabledKernels() {
  return absl::UnimplementedError("only a kernel that failed its check at start takes this call");
}

absl::Status Unfit(const char* field, const std::string& name, const absl::Status& check) {
  return Unmet(field, " is \"", name, "\", which ",
               check.ok() ? "does not support this call's type, sizes or options"
                          : "failed its check at start");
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

absl::Status AdmitPlans(int64_t items, const Requester& requester) {
  // A plan is sorted in a list of wider entries, of which a stable sort takes half again, and
  // cutting keys makes a second list.
  constexpr int64_t kBytesPerItem = 4 * sizeof(WorkItem);
  constexpr int64_t kUncountedBytes = 1 << 20;
  const int64_t bytes = items * kBytesPerItem;
  if (bytes <= kUncountedBytes || requester.reservation == nullptr) return absl::OkStatus();
  return requester.reservation->Add(bytes);
}

}  // namespace attnd::engine
