#include "server/engine/queue/requester.h"

namespace attnd::engine {

absl::Status AdmitPlans(int64_t items, const Requester& requester) {
  // A plan is sorted in a list of wider entries, of which a stable sort takes half again, and
  // split-K makes a second list.
  constexpr int64_t kBytesPerItem = 4 * sizeof(WorkItem);
  constexpr int64_t kUncountedBytes = 1 << 20;
  const int64_t bytes = items * kBytesPerItem;
  if (bytes <= kUncountedBytes || requester.reservation == nullptr) return absl::OkStatus();
  return requester.reservation->Add(bytes);
}

}  // namespace attnd::engine
