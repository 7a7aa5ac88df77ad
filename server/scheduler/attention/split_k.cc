#include "server/scheduler/attention/split_k.h"

#include <algorithm>
#include <iterator>
#include <queue>
#include <span>

#include "kernels/api/rules/head_homes.h"
#include "server/scheduler/attention/scheduler.h"
#include "server/scheduler/attention/shared_keys.h"

namespace attnd::scheduler {
namespace {

// A worker may exceed its share by the share divided by this. Decode is bound by memory, so the
// last workers speed up as the others end, while every split costs a merge.
constexpr int64_t kOverrunDivisor = 8;

// Batch-invariant splits cannot depend on the batch, so they must be few enough for a full batch
// and many enough for a lone sequence.
constexpr int32_t kInvariantFactor = 4;
constexpr int32_t kMostInvariantSplits = 64;

// Numbers an item's splits, and reserves partials for them and for `shared` more splits after them.
void Number(std::span<WorkItem> splits, int32_t shared, Plan& plan) {
  const int32_t count = static_cast<int32_t>(splits.size()) + shared;
  if (count == 1) return;
  int32_t index = 0;
  for (WorkItem& split : splits) {
    split.split = index++;
    split.splits = count;
    split.first_partial = plan.partials;
  }
  plan.merges.push_back(splits.front());
  plan.partials += count;
  plan.partial_rows = std::max(plan.partial_rows, splits.front().rows());
}

// Keeps the splits of an item next to each other, numbered from 0.
std::vector<WorkItem> SplitItems(std::vector<WorkItem> items, int32_t workers,
                                 const Tiling& tiling) {
  const auto cost = [&](const WorkItem& item) { return CostOf(item, tiling); };
  if (!std::ranges::is_sorted(items, std::greater(), cost)) {
    std::ranges::stable_sort(items, std::greater(), cost);
  }
  int64_t total = 0;
  for (const WorkItem& item : items) total += cost(item);
  const int64_t share = CeilDiv<int64_t>(total, workers);
  const int32_t least_keys = RoundUp(tiling.split_keys, tiling.keys);

  std::priority_queue loads(std::greater<>{}, std::vector<int64_t>(workers));
  std::vector<WorkItem> splits;
  splits.reserve(items.size() + workers);
  for (WorkItem rest : items) {
    const int64_t step_cost = RoundUp(rest.rows(), tiling.row_step);
    do {
      const int64_t load = loads.top();
      WorkItem& split = splits.emplace_back(rest);
      if (load + cost(rest) > share + share / kOverrunDivisor) {
        const int64_t keys =
            std::max<int64_t>(CeilDiv(share - load, step_cost) * tiling.keys, least_keys);
        if (rest.keys.size() - keys >= least_keys) {
          split.keys.end = split.keys.begin + static_cast<int32_t>(keys);
        }
      }
      rest.keys.begin = split.keys.end;
      ++rest.split;
      loads.pop();
      loads.push(load + cost(split));
    } while (rest.keys.size() > 0);
  }
  return splits;
}

// A home with few workers gets splits for the average number of workers, since other homes' workers
// will come to help it.
std::vector<WorkItem> SplitInHomes(std::vector<WorkItem> items, int32_t kv_heads, int32_t workers,
                                   int32_t homes, const Tiling& tiling) {
  if (homes == 1) return SplitItems(std::move(items), workers, tiling);
  std::vector<WorkItem> splits;
  for (const HeadRange& heads : DivideHeads(kv_heads, homes)) {
    std::vector<WorkItem> own;
    std::ranges::copy_if(items, std::back_inserter(own),
                         [&](const WorkItem& item) { return heads.Contains(item.kv_head); });
    own = SplitItems(std::move(own), CeilDiv(workers * heads.homes.count, homes), tiling);
    splits.insert(splits.end(), own.begin(), own.end());
  }
  return splits;
}

}  // namespace

std::vector<WorkItem> SplitToBalance(const Problem& problem, std::vector<WorkItem> items,
                                     int32_t workers, int32_t homes, Plan& plan) {
  Sharing sharing(problem, plan.tiling, items);
  std::vector<WorkItem> splits =
      SplitInHomes(std::move(items), problem.kv_heads, workers, homes, plan.tiling);
  sharing.Count(splits);
  for (auto first = splits.begin(); first != splits.end();) {
    const auto end =
        std::find_if(first + 1, splits.end(), [](const WorkItem& item) { return item.split == 0; });
    if (first->first_member < 0) {
      const auto own = static_cast<int32_t>(end - first);
      Number({first, end}, sharing.TakePartials(*first, plan.partials + own), plan);
    }
    first = end;
  }
  sharing.ListMembers(splits, plan);
  return splits;
}

int32_t MostInvariantSplits(int32_t keys, const Tiling& tiling) {
  return std::clamp(keys / (kInvariantFactor * tiling.split_keys), 1, kMostInvariantSplits);
}

void SplitInvariantly(const WorkItem& item, std::vector<WorkItem>& splits, Plan& plan) {
  const int32_t size = item.keys.size();
  const int32_t step =
      RoundUp(CeilDiv(size, MostInvariantSplits(size, plan.tiling)), plan.tiling.keys);
  const size_t first = splits.size();
  int32_t begin = item.keys.begin;
  do {
    const int32_t end = begin + std::min(step, item.keys.end - begin);
    splits.emplace_back(item).keys = {begin, end};
    begin = end;
  } while (begin < item.keys.end);
  Number(std::span(splits).subspan(first), 0, plan);
}

}  // namespace attnd::scheduler
