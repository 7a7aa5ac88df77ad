#include "server/scheduler/attention/shared_keys.h"

#include <algorithm>
#include <utility>

#include "server/scheduler/attention/scheduler.h"

namespace attnd::scheduler {
namespace {

// With fewer shared keys than this, reading them again is faster than merging another split.
constexpr int32_t kLeastKeys = 512;
// Bounds the search, and the splits of a row.
constexpr int kMostLevels = 8;

// A sequence that may share its first `pages`.
struct Candidate {
  int32_t sequence;
  int32_t pages;
  int64_t cache;
  const int32_t* table;
};

class Search {
 public:
  explicit Search(int32_t page_size) : page_size_(page_size) {}

  // All of `group` have the same pages before page `at`, and the pages before `found_end` are in
  // `found` already.
  void Divide(std::span<Candidate> group, int32_t found_end, int32_t at, int levels) {
    const auto ended =
        std::ranges::partition(group, [at](const Candidate& c) { return c.pages > at; });
    group = group.first(group.size() - ended.size());
    const auto page = [at](const Candidate& c) { return std::pair(c.cache, c.table[at]); };
    std::ranges::sort(group, std::less(), page);
    while (!group.empty()) {
      const size_t size =
          std::ranges::upper_bound(group, page(group[0]), std::less(), page) - group.begin();
      if (size > 1) Follow(group.first(size), found_end, at, levels);
      group = group.subspan(size);
    }
  }

  std::vector<SharedKeys> found;

 private:
  void Follow(std::span<Candidate> branch, int32_t found_end, int32_t at, int levels) {
    const int32_t* first = branch[0].table;
    int32_t end = branch[0].pages;
    for (const Candidate& other : branch.subspan(1)) {
      // std::equal is a memcmp, which is many times faster than std::mismatch.
      if (other.pages >= end && std::equal(first + at, first + end, other.table + at)) continue;
      end = static_cast<int32_t>(
          std::mismatch(first + at, first + end, other.table + at, other.table + other.pages)
              .first -
          first);
    }
    if ((end - found_end) * page_size_ >= kLeastKeys) {
      SharedKeys& shared = found.emplace_back(SharedKeys{found_end * page_size_, end * page_size_});
      for (const Candidate& member : branch) shared.sequences.push_back(member.sequence);
      std::ranges::sort(shared.sequences);
      found_end = end;
    }
    if (levels > 1) Divide(branch, found_end, end, levels - 1);
  }

  int32_t page_size_;
};

}  // namespace

std::vector<SharedKeys> FindSharedKeys(const Problem& problem, std::span<const int32_t> pages) {
  if (!MayShareKeys(problem)) return {};
  const Visibility visibility(problem.rules);
  std::vector<Candidate> candidates;
  for (int32_t index = 0; index < std::ssize(problem.sequences); ++index) {
    const Sequence& sequence = problem.sequences[index];
    if (!Phase::Decode().Has(sequence)) continue;
    const int32_t seen_by_all =
        std::min(visibility.KeysOf(sequence, 0).end, FirstMaskedKey(sequence));
    if (seen_by_all < kLeastKeys || visibility.KeysOf(sequence, sequence.queries - 1).begin > 0)
      continue;
    candidates.push_back(
        {index, seen_by_all / problem.page_size, sequence.cache, &pages[sequence.first_page]});
  }
  Search search(problem.page_size);
  search.Divide(candidates, 0, 0, kMostLevels);
  return std::move(search.found);
}

Sharing::Sharing(const Problem& problem, const Tiling& tiling, std::vector<WorkItem>& items)
    : problem_(problem) {
  if (!tiling.shares_keys || problem.shared.empty()) return;
  // A member's rows must all be in one item, and nothing is gained unless an item holds two.
  // Calls that name different kernels can share a launch, and then members lie in another plan.
  std::vector<bool> in_plan(problem.sequences.size());
  for (const WorkItem& item : items) in_plan[item.sequence] = true;
  const int32_t heads = problem.group_size();
  const int32_t most_queries = tiling.rows / heads;
  for (const SharedKeys& shared : problem.shared) {
    for (const int32_t sequence : shared.sequences) {
      if (!in_plan[sequence] || 2 * problem.sequences[sequence].queries > most_queries) return;
    }
  }

  std::vector<int32_t> own_from(problem.sequences.size());
  std::vector<WorkItem> added;
  for (const SharedKeys& shared : problem.shared) {
    const size_t first = added.size();
    for (const int32_t sequence : shared.sequences) {
      own_from[sequence] = std::max(own_from[sequence], shared.end);
      const int32_t queries = problem.sequences[sequence].queries;
      if (added.size() == first || added.back().queries + queries > most_queries) {
        added.push_back({.sequence = sequence,
                         .heads = heads,
                         .keys = {shared.begin, shared.end},
                         .first_member = static_cast<int32_t>(teams_.size())});
        teams_.emplace_back();
      }
      added.back().queries += queries;
      teams_.back().push_back(sequence);
    }
  }
  for (WorkItem& item : items) item.keys.begin = std::max(item.keys.begin, own_from[item.sequence]);
  for (int32_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
    for (WorkItem item : added) {
      item.kv_head = kv_head;
      item.first_head = kv_head * heads;
      items.push_back(item);
    }
  }
  entries_.resize(problem.sequences.size() * problem.kv_heads);
}

void Sharing::Count(std::span<const WorkItem> splits) {
  for (const WorkItem& split : splits) {
    if (split.first_member < 0) continue;
    for (const int32_t sequence : teams_[split.first_member]) ++EntryOf(sequence, split.kv_head);
  }
}

int32_t Sharing::TakePartials(const WorkItem& item, int32_t first) {
  if (entries_.empty() || EntryOf(item.sequence, item.kv_head) == 0) return 0;
  return std::exchange(EntryOf(item.sequence, item.kv_head), first);
}

void Sharing::ListMembers(std::span<WorkItem> splits, Plan& plan) {
  for (WorkItem& split : splits) {
    if (split.first_member < 0) continue;
    const std::vector<int32_t>& team = teams_[split.first_member];
    split.first_member = static_cast<int32_t>(plan.members.size());
    for (const int32_t index : team) {
      const Sequence& sequence = problem_.sequences[index];
      const int32_t partial = EntryOf(index, split.kv_head)++;
      for (int32_t query = 0; query < sequence.queries; ++query) {
        plan.members.push_back({sequence.query_row + query, partial, query * split.heads});
      }
    }
  }
}

}  // namespace attnd::scheduler
