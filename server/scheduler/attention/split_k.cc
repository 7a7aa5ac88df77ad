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
constexpr int64_t kOverrunDivisor = 32;

// Batch-invariant splits cannot depend on the batch, so they must be few enough for a full batch
// and many enough for a lone sequence.
constexpr int32_t kInvariantFactor = 4;
constexpr int32_t kMostInvariantSplits = 64;
// Over all of a KV head's tiles of rows, which bounds the memory of a sequence's partials.
constexpr int32_t kMostInvariantItems = 128;
// Past decode they are this much longer again, which keeps the partials small beside K and V. A
// sequence with more than one tile of rows is not split.
constexpr int32_t kInvariantFactorPastDecode = 4;

// In steps of a full tile: the time to launch a merge, and to write or read a partial.
constexpr int64_t kMergeSteps = 3;
constexpr int64_t kPartialSteps = 1;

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

// Models workers that each take the next item as they come free.
class Workers {
 public:
  // A split costs `split_steps` more than a whole item with its keys.
  Workers(int32_t count, const Tiling& tiling, int64_t split_steps = 0)
      : tiling_(tiling), split_steps_(split_steps), loads_({}, std::vector<int64_t>(count)) {}

  int64_t end() const { return end_; }
  int64_t EndOf(const WorkItem& next) const { return loads_.top() + CostOf(next, tiling_); }

  void Take(const WorkItem& item, int64_t extra = 0) {
    const int64_t load = EndOf(item) + extra;
    loads_.pop();
    loads_.push(load);
    end_ = std::max(end_, load);
  }

  // Takes an item, and appends it to `splits`. While what is left of it would end after `limit`,
  // a split is cut off whose keys take until `target`. Splits are numbered from 0.
  void TakeInSplits(WorkItem rest, int64_t target, int64_t limit, std::vector<WorkItem>& splits) {
    const int32_t least_keys = RoundUp(tiling_.split_keys, tiling_.keys);
    const int64_t step_cost = RoundUp(rest.rows(), tiling_.row_step);
    do {
      WorkItem& split = splits.emplace_back(rest);
      if (EndOf(rest) > limit) {
        const int64_t keys =
            std::max<int64_t>(CeilDiv(target - loads_.top(), step_cost) * tiling_.keys, least_keys);
        if (rest.keys.size() - keys >= least_keys) {
          split.keys.end = split.keys.begin + static_cast<int32_t>(keys);
        }
      }
      rest.keys.begin = split.keys.end;
      Take(split, rest.split > 0 || rest.keys.size() > 0 ? split_steps_ * rest.rows() : 0);
      ++rest.split;
    } while (rest.keys.size() > 0);
  }

 private:
  const Tiling& tiling_;
  const int64_t split_steps_;
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> loads_;
  int64_t end_ = 0;
};

int64_t ShareOf(std::span<const WorkItem> items, int32_t workers, const Tiling& tiling) {
  int64_t total = 0;
  for (const WorkItem& item : items) total += CostOf(item, tiling);
  return CeilDiv<int64_t>(total, workers);
}

// Calls visit(splits) for the splits of each item, which lie together.
template <typename Visit>
void ForEachItem(std::span<WorkItem> splits, const Visit& visit) {
  for (auto first = splits.begin(); first != splits.end();) {
    const auto end =
        std::find_if(first + 1, splits.end(), [](const WorkItem& item) { return item.split == 0; });
    visit(std::span(first, end));
    first = end;
  }
}

std::vector<WorkItem> SplitItems(std::vector<WorkItem> items, int32_t count, const Tiling& tiling) {
  const auto cost = [&](const WorkItem& item) { return CostOf(item, tiling); };
  if (!std::ranges::is_sorted(items, std::greater(), cost)) {
    std::ranges::stable_sort(items, std::greater(), cost);
  }
  const int64_t share = ShareOf(items, count, tiling);
  Workers workers(count, tiling);
  std::vector<WorkItem> splits;
  splits.reserve(items.size() + count);
  for (const WorkItem& item : items) {
    workers.TakeInSplits(item, share, share + share / kOverrunDivisor, splits);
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
  ForEachItem(splits, [&](std::span<WorkItem> own) {
    if (own.front().first_member >= 0) return;
    const auto count = static_cast<int32_t>(own.size());
    Number(own, sharing.TakePartials(own.front(), plan.partials + count), plan);
  });
  sharing.ListMembers(splits, plan);
  return splits;
}

bool SplitTail(std::vector<WorkItem>& items, int32_t workers, double least_gain, Plan& plan) {
  const Tiling& tiling = plan.tiling;
  const int64_t step = RoundUp(tiling.rows, tiling.row_step);
  const int64_t share = ShareOf(items, workers, tiling);
  Workers early(workers, tiling, kPartialSteps);
  auto tail = items.begin();
  for (; tail != items.end() && early.EndOf(*tail) <= share; ++tail) early.Take(*tail);

  Workers whole = early;
  for (const WorkItem& item : std::span(tail, items.end())) whole.Take(item);
  auto best_end = static_cast<int64_t>(static_cast<double>(whole.end()) * (1 - least_gain));
  std::vector<WorkItem> best;
  // Splits add work, so the workers cannot end at their share. Later ends are tried in turn.
  for (int64_t late = step; share + late + kMergeSteps * step < best_end;
       late += std::max(step, late / 2)) {
    Workers trial = early;
    std::vector<WorkItem> splits;
    const int64_t limit = share + late;
    for (const WorkItem& item : std::span(tail, items.end())) {
      const int64_t overhead = step + kPartialSteps * item.rows();
      trial.TakeInSplits(item, limit - overhead - (step - 1), limit, splits);
    }
    int64_t partial_rows = 0;
    ForEachItem(splits, [&](std::span<WorkItem> own) {
      if (own.size() > 1) partial_rows += std::ssize(own) * own.front().rows();
    });
    const int64_t end = trial.end() + kMergeSteps * step + kPartialSteps * partial_rows / workers;
    if (end >= best_end) continue;
    best_end = end;
    best = std::move(splits);
  }
  if (best.empty()) return false;
  ForEachItem(best, [&](std::span<WorkItem> own) { Number(own, 0, plan); });
  items.erase(tail, items.end());
  items.insert(items.end(), best.begin(), best.end());
  return true;
}

int32_t MostInvariantSplits(const Problem& problem, int32_t queries, int32_t keys,
                            const Tiling& tiling) {
  if (queries > std::max(tiling.QueriesPerItem(problem), kMaxDecodeQueries)) return 1;
  const int32_t factor =
      kInvariantFactor * (queries > kMaxDecodeQueries ? kInvariantFactorPastDecode : 1);
  const int32_t tiles = std::max(1, CeilDiv(queries * problem.group_size(), tiling.rows));
  const int32_t most = std::clamp(kMostInvariantItems / tiles, 1, kMostInvariantSplits);
  return std::clamp(keys / (factor * tiling.split_keys), 1, most);
}

void SplitInvariantly(const Problem& problem, const WorkItem& item, std::vector<WorkItem>& splits,
                      Plan& plan) {
  const int32_t size = item.keys.size();
  const int32_t step =
      RoundUp(CeilDiv(size, MostInvariantSplits(problem, problem.sequences[item.sequence].queries,
                                                size, plan.tiling)),
              plan.tiling.keys);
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
