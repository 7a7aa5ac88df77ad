#include "server/engine/queue/requester.h"

#include <algorithm>

#include "kernels/api/rules/lists.h"
#include "server/base/errors.h"

namespace attnd::engine {
namespace {

absl::Status AdmitUnlessSmall(int64_t bytes, const Requester& requester) {
  constexpr int64_t kUncountedBytes = 1 << 20;
  if (bytes <= kUncountedBytes || requester.reservation == nullptr) return absl::OkStatus();
  return requester.reservation->Add(bytes);
}

}  // namespace

absl::Status AdmitPlans(int64_t items, const Requester& requester) {
  // A plan is sorted in a list of wider entries, of which a stable sort takes half again, and
  // split-K makes a second list.
  constexpr int64_t kBytesPerItem = 4 * sizeof(WorkItem);
  return AdmitUnlessSmall(items * kBytesPerItem, requester);
}

absl::Status AdmitLists(const DeviceInfo& device, const Problem& problem,
                        const Requester& requester) {
  if (!problem.lists) return absl::OkStatus();
  const Visibility visibility(problem.rules);
  double keys = 0;
  for (const Sequence& sequence : problem.sequences) {
    if (sequence.queries == 0) continue;
    keys += static_cast<double>(sequence.queries) *
            MostListed(*problem.lists, visibility.KeysOf(sequence, 0, sequence.queries));
  }
  const double bytes = keys * problem.lists->heads * sizeof(int32_t);
  constexpr int64_t kMostBytes = int64_t{4} << 30;
  // Pools and weights leave a tenth of a GPU.
  const int64_t most =
      std::min(device.is_gpu() ? device.memory_bytes / 16 : kMostBytes, kMostBytes);
  if (bytes > static_cast<double>(most)) {
    return Exhausted("the keys that indices can name take ", bytes, " bytes to list, but ",
                     device.name, " has ", most, " for that: send fewer queries");
  }
  return AdmitUnlessSmall(device.uses_host_memory() ? static_cast<int64_t>(bytes) : 0, requester);
}

}  // namespace attnd::engine
