#include "kernels/cpu/select/select_plan.h"

#include <algorithm>
#include <functional>

namespace attnd::cpu {
namespace {

// An item's queries stay in a core's L2, and so do their shortlists.
constexpr int32_t kIndexItemElements = 64 << 10;
constexpr int32_t kIndexItemQueries = 16;
// Loading a key costs about as much as its products with this many rows.
constexpr int32_t kLoadRows = 16;
// Every split hands on a whole list, so a shorter one would gain little.
constexpr int32_t kLeastIndexSplit = 2048;
constexpr int32_t kIndexItemsPerWorker = 2;

int64_t WorkOf(const WorkItem& item) {
  return (int64_t{item.rows()} + kLoadRows) * item.keys.size();
}

}  // namespace

Plan PlanSelect(const Problem& problem, const Selector& selector, int32_t workers) {
  const int32_t step =
      std::clamp(kIndexItemElements / problem.key_dim / problem.q_heads, 1, kIndexItemQueries);
  const Visibility visibility(problem.rules);
  std::vector<WorkItem> whole;
  Plan plan{.tiling = {.rows = 1}, .domains = {{}}};
  int64_t total = 0;
  for (int32_t index = 0; index < std::ssize(problem.sequences); ++index) {
    const Sequence& sequence = problem.sequences[index];
    for (int32_t first = 0; first < sequence.queries; first += step) {
      const int32_t queries = std::min(step, sequence.queries - first);
      whole.push_back({.sequence = index,
                       .heads = problem.q_heads,
                       .first_query = first,
                       .queries = queries,
                       .keys = visibility.KeysOf(sequence, first, queries)});
      total += WorkOf(whole.back());
      plan.tiling.rows = std::max(plan.tiling.rows, whole.back().rows());
    }
  }
  std::ranges::stable_sort(whole, std::greater(), WorkOf);

  const int64_t share = total / (workers == 1 ? 1 : workers * kIndexItemsPerWorker) + 1;
  const int64_t block = std::max(selector.block, 1);
  for (WorkItem item : whole) {
    const KeyRange keys = item.keys;
    const int64_t position = problem.sequences[item.sequence].key_position;
    const int32_t most = keys.size() / std::max(kLeastIndexSplit, selector.count);
    item.splits = static_cast<int32_t>(
        std::max<int64_t>(std::min<int64_t>(CeilDiv(WorkOf(item), share), most), 1));
    item.first_partial = plan.partials;
    if (item.splits > 1) plan.partials += item.splits;
    for (; item.split < item.splits; ++item.split, item.keys.begin = item.keys.end) {
      const int64_t end = keys.begin + int64_t{keys.size()} * (item.split + 1) / item.splits;
      item.keys.end = static_cast<int32_t>(
          std::min<int64_t>(RoundUp(position + end, block) - position, keys.end));
      plan.domains.front().push_back(item);
    }
  }
  return plan;
}

}  // namespace attnd::cpu
