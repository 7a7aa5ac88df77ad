#include "server/engine/queue/requester.h"

#include <algorithm>

#include "kernels/api/rules/lists.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/scheduler/attention/scheduler.h"

namespace attnd::engine {
namespace {

absl::Status AdmitUnlessSmall(int64_t bytes, const Requester& requester) {
  constexpr int64_t kUncountedBytes = 1 << 20;
  if (bytes <= kUncountedBytes || requester.reservation == nullptr) return absl::OkStatus();
  return requester.reservation->Add(bytes);
}

// `use` says what the bytes are for.
absl::Status AdmitScratch(const DeviceInfo& device, double bytes, const char* use,
                          const Requester& requester) {
  int64_t most = int64_t{4} << 30;
  // Pools and weights leave a tenth of a GPU.
  if (device.is_gpu()) most = std::min(most, device.memory_bytes / 16);
  if (bytes > static_cast<double>(most)) {
    return Exhausted(device.name, " would need ", bytes, " bytes for ", use, ", but has ", most,
                     ": split the call");
  }
  return AdmitUnlessSmall(device.uses_host_memory() ? static_cast<int64_t>(bytes) : 0, requester);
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
  int32_t longest = 0;
  for (const Sequence& sequence : problem.sequences) {
    if (sequence.queries == 0) continue;
    const KeyRange keys = visibility.KeysOf(sequence, 0, sequence.queries);
    longest = std::max(longest, MostListed(*problem.lists, keys));
  }
  // A GPU resolves all lists before it attends, and a CPU's workers each one at a time.
  const auto lists = static_cast<double>(problem.query_rows() * problem.lists->heads);
  const double keys =
      device.is_gpu() ? lists * longest
                      : 1.0 * device.topology.workers() * (1.0 * longest + problem.lists->entries);
  return AdmitScratch(device, keys * sizeof(int32_t), "the keys that indices can name", requester);
}

absl::Status AdmitSelect(const DeviceInfo& device, const Problem& problem, const Selector& selector,
                         const Requester& requester) {
  if (problem.query_rows() > scheduler::kMaxItems) {
    return Exhausted("the batch has ", problem.query_rows(), " queries, but Select takes at most ",
                     scheduler::kMaxItems, ": use a smaller batch");
  }
  ATTND_TRY(AdmitPlans(problem.query_rows(), requester));
  const KeyLists lists = selector.ListsFor(problem);
  int32_t queries = 0;
  double candidates = 0;
  for (const Sequence& sequence : problem.sequences) {
    queries = std::max(queries, sequence.queries);
    candidates = std::max<double>(candidates, CeilDiv(sequence.keys, lists.block));
  }
  // A GPU holds all scores of at least one query. A CPU's worker has a few items under way, each
  // of a few queries, whose shortlists keep a score, an entry and a rank for twice the count.
  constexpr int32_t kItemsOfWorker = 3;
  constexpr int32_t kQueriesOfItem = 16;
  const double shortlisted = 1.0 * device.topology.workers() * kItemsOfWorker *
                             std::min(queries, kQueriesOfItem) *
                             std::min(candidates, 2.0 * selector.count);
  const double all = static_cast<double>(problem.query_rows()) * candidates;
  const double words = device.is_gpu() ? candidates : 3 * std::min(shortlisted, all);
  return AdmitScratch(device, words * lists.heads * sizeof(float), "Select's scores", requester);
}

}  // namespace attnd::engine
