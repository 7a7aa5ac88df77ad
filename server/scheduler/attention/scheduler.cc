#include "server/scheduler/attention/scheduler.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "kernels/api/rules/head_homes.h"
#include "kernels/api/rules/lists.h"
#include "server/scheduler/attention/split_k.h"

namespace attnd::scheduler {
namespace {

// Several domains share out the splits again by head, which gives back some of what was gained.
constexpr double kLeastGainOverDomains = 0.125;

struct Entry {
  WorkItem item;
  int64_t cost = 0;
  int32_t block = 0;  // Its query block's rank in its head, longest first.
  double start = 0;   // The share of its kind's cost that comes before it.
};

// Some of a device's domains, and their lists in a plan.
struct Domains {
  std::span<const CacheDomain> caches;
  std::span<std::vector<WorkItem>> items;
};

// The number of homes (NUMA nodes) that hold the heads. Contiguous K/V lies wherever the caller put
// it, so it counts as having one.
int32_t HomesOf(const Problem& problem, const Topology& topology) {
  return problem.paged() ? topology.homes() : 1;
}

void SortLongestFirst(std::span<Entry> entries) {
  std::ranges::stable_sort(entries, std::greater(), &Entry::cost);
}

void SortBlockFirst(std::span<Entry> entries) {
  std::ranges::stable_sort(entries, std::less(), &Entry::block);
}

// A sequence's query blocks, longest first. They are the same for all of its heads. The block that
// is not full comes last, or first if that costs less, as it can under a causal rule.
std::vector<Entry> QueryBlocks(const Problem& problem, const Tiling& tiling, int32_t index) {
  const Sequence& sequence = problem.sequences[index];
  const Visibility visibility(problem.rules);
  const int32_t heads = tiling.HeadsPerItem(problem.group_size());
  const int32_t step = tiling.QueriesPerItem(problem);
  const auto blocks_from = [&](int32_t start) {
    std::pair<int64_t, std::vector<Entry>> cut;
    for (; start < sequence.queries; start += step) {
      const int32_t first = std::max(start, 0);
      const int32_t queries = std::min(start + step, sequence.queries) - first;
      const KeyRange keys = visibility.KeysOf(sequence, first, queries);
      const WorkItem item{
          .sequence = index,
          .heads = heads,
          .first_query = first,
          .queries = queries,
          .keys = problem.lists ? KeyRange{0, MostListed(*problem.lists, keys)} : keys};
      cut.first += cut.second.emplace_back(Entry{item, CostOf(item, tiling)}).cost;
    }
    return cut;
  };
  auto [cost, blocks] = blocks_from(0);
  if (const int32_t rest = sequence.queries % step; rest > 0 && blocks.size() > 1) {
    auto [other_cost, others] = blocks_from(rest - step);
    if (other_cost < cost) blocks = std::move(others);
  }
  SortLongestFirst(blocks);
  return std::move(blocks);
}

std::vector<Entry> ListHeadFirst(const Problem& problem, const Tiling& tiling, Phase phase) {
  const int32_t group = problem.group_size();
  const int32_t heads = tiling.HeadsPerItem(problem.group_size());
  std::vector<Entry> entries;
  entries.reserve(CountItems(problem, tiling, phase));
  for (int32_t index = 0; index < std::ssize(problem.sequences); ++index) {
    if (!phase.Has(problem.sequences[index])) continue;
    const std::vector<Entry> blocks = QueryBlocks(problem, tiling, index);
    for (int32_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      for (int32_t block = 0; block < std::ssize(blocks); ++block) {
        for (int32_t first = 0; first < group; first += heads) {
          WorkItem item = blocks[block].item;
          item.kv_head = kv_head;
          item.first_head = kv_head * group + first;
          item.heads = std::min(heads, group - first);
          entries.push_back({item, CostOf(item, tiling), block});
        }
      }
    }
  }
  return entries;
}

void SplitEachInvariantly(const Problem& problem, std::vector<Entry>& entries, Plan& plan) {
  std::vector<Entry> cut;
  std::vector<WorkItem> splits;
  for (const Entry& entry : entries) {
    splits.clear();
    SplitInvariantly(problem, entry.item, splits, plan);
    for (const WorkItem& split : splits)
      cut.push_back({split, CostOf(split, plan.tiling), entry.block});
  }
  entries = std::move(cut);
}

std::vector<WorkItem> ItemsOf(std::span<const Entry> entries) {
  std::vector<WorkItem> items(entries.size());
  std::ranges::transform(entries, items.begin(), &Entry::item);
  return items;
}

// A split counts as a query block of its head.
std::vector<Entry> EntriesOf(std::span<const WorkItem> splits, const Tiling& tiling) {
  std::vector<Entry> entries;
  entries.reserve(splits.size());
  for (const WorkItem& split : splits)
    entries.push_back({split, CostOf(split, tiling), split.split});
  return entries;
}

void SortByHead(std::span<Entry> entries) {
  std::ranges::stable_sort(entries, std::less(), [](const Entry& entry) {
    return std::pair(entry.item.sequence, entry.item.kv_head);
  });
}

// Gives each entry to the domain with the least cost for each worker. With equal costs that is
// round-robin, which is how a GPU deals out workgroups.
void Deal(std::span<const Entry> entries, const Domains& domains) {
  std::vector<double> load(domains.caches.size());
  for (const Entry& entry : entries) {
    const auto domain = std::ranges::min_element(load) - load.begin();
    load[domain] += static_cast<double>(entry.cost) / domains.caches[domain].workers;
    domains.items[domain].push_back(entry.item);
  }
}

// Cuts the entries into one range for each domain by cost. A cut may fall inside a head, so that no
// domain idles when heads are few or uneven.
std::vector<std::span<Entry>> Cut(std::span<Entry> entries, std::span<const CacheDomain> domains) {
  int32_t workers = 0;
  for (const CacheDomain& domain : domains) workers += domain.workers;
  double total = 0;
  for (const Entry& entry : entries) total += static_cast<double>(entry.cost);
  std::vector<std::span<Entry>> ranges;
  double target = 0;
  double taken = 0;
  for (const CacheDomain& domain : domains) {
    target += total * domain.workers / workers;
    size_t count = 0;
    for (; count < entries.size(); ++count) {
      const auto cost = static_cast<double>(entries[count].cost);
      if (taken + cost / 2 > target && &domain != &domains.back()) break;
      taken += cost;
    }
    ranges.push_back(entries.first(count));
    entries = entries.subspan(count);
  }
  return ranges;
}

// Groups are formed from the end, so that the last one, which decides how evenly the workers
// finish, is a full one. K/V gets a third of the cache: Q and the output pass through it too, and
// the two halves of an NVIDIA L2 each keep a copy of a line that both read.
void SortWithinCacheGroups(std::span<Entry> entries, const Problem& problem, int64_t cache_bytes) {
  size_t group_end = entries.size();
  int64_t bytes = 0;
  for (size_t end = entries.size(); end > 0;) {
    const WorkItem last = entries[end - 1].item;
    KeyRange keys = last.keys;
    size_t begin = end;
    for (; begin > 0; --begin) {
      const WorkItem& item = entries[begin - 1].item;
      if (item.sequence != last.sequence || item.kv_head != last.kv_head) break;
      keys = {std::min(keys.begin, item.keys.begin), std::max(keys.end, item.keys.end)};
    }
    const int64_t head_bytes = keys.size() * BytesPerKey(problem);
    if (bytes + head_bytes > cache_bytes / 3) {
      SortLongestFirst(entries.subspan(end, group_end - end));
      group_end = end;
      bytes = 0;
    }
    bytes += head_bytes;
    end = begin;
  }
  SortLongestFirst(entries.first(group_end));
}

// The order of Mapping::kAuto in one domain. An item with all of its head's rows needs no cache,
// and waits for memory more than it multiplies. Such items run longest first, spread evenly among
// the others, so that memory and arithmetic are busy at once.
void SortForOneCache(std::span<Entry> entries, const Problem& problem, int64_t cache_bytes) {
  const auto rereads = [&](const Entry& entry) {
    return entry.item.rows() <
           int64_t{problem.sequences[entry.item.sequence].queries} * problem.group_size();
  };
  const std::span<Entry> streaming = std::ranges::stable_partition(entries, rereads);
  const std::span<Entry> cached = entries.first(entries.size() - streaming.size());
  SortWithinCacheGroups(cached, problem, cache_bytes);
  SortLongestFirst(streaming);
  if (cached.empty() || streaming.empty()) return;
  for (const std::span<Entry> kind : {cached, streaming}) {
    double total = 0;
    for (Entry& entry : kind)
      entry.start = std::exchange(total, total + static_cast<double>(entry.cost));
    for (Entry& entry : kind) entry.start /= total;
  }
  std::ranges::inplace_merge(entries, streaming.begin(), std::less(), &Entry::start);
}

// Gives each domain a range of the entries, for the mappings in which a domain owns heads, and
// sorts it as the mapping says.
void Own(std::span<Entry> entries, const Problem& problem, Mapping mapping,
         const Domains& domains) {
  const std::vector<std::span<Entry>> ranges = Cut(entries, domains.caches);
  for (size_t domain = 0; domain < ranges.size(); ++domain) {
    if (mapping == Mapping::kSwizzledBlockFirst) SortBlockFirst(ranges[domain]);
    if (mapping == Mapping::kAuto) {
      SortForOneCache(ranges[domain], problem, domains.caches[domain].cache_bytes);
    }
    std::vector<WorkItem>& items = domains.items[domain];
    items.reserve(items.size() + ranges[domain].size());
    for (const Entry& entry : ranges[domain]) items.push_back(entry.item);
  }
}

// Calls place(entries, domains) for each range of heads, with the domains whose memory holds them.
template <typename Place>
void InHomes(std::span<Entry> entries, int32_t kv_heads, int32_t homes, const Domains& all,
             const Place& place) {
  if (homes == 1) return place(entries, all);
  const auto first_of = [&](int32_t home) {
    return std::ranges::lower_bound(all.caches, home, {}, &CacheDomain::home) - all.caches.begin();
  };
  for (const HeadRange& heads : DivideHeads(kv_heads, homes)) {
    const auto rest = std::ranges::stable_partition(
        entries, [&](const Entry& entry) { return heads.Contains(entry.item.kv_head); });
    const size_t first = first_of(heads.homes.first);
    const size_t count = first_of(heads.homes.first + heads.homes.count) - first;
    place(entries.first(entries.size() - rest.size()),
          {all.caches.subspan(first, count), all.items.subspan(first, count)});
    entries = entries.last(rest.size());
  }
}

Plan PlaceItems(const Problem& problem, const Topology& topology, const Tiling& tiling,
                Mapping mapping, Phase phase) {
  std::vector<Entry> entries = ListHeadFirst(problem, tiling, phase);
  Plan plan{.tiling = tiling};
  plan.domains.resize(topology.domains.size());
  const Domains all{topology.domains, plan.domains};
  const int32_t homes = HomesOf(problem, topology);
  const int32_t workers = topology.workers() * tiling.items_per_worker;
  const auto decoding = [&](const Entry& entry) {
    return Phase::Decode().Has(problem.sequences[entry.item.sequence]);
  };
  if (tiling.split_keys > 0 && problem.batch_invariant) {
    SplitEachInvariantly(problem, entries, plan);
  } else if (tiling.split_keys > 0 && (phase.decodes() || std::ranges::all_of(entries, decoding))) {
    entries = EntriesOf(SplitToBalance(problem, ItemsOf(entries), workers, homes, plan), tiling);
    if (mapping == Mapping::kAuto) {
      // Decode reads each key once, so only the order in which workers come free matters.
      InHomes(entries, problem.kv_heads, homes, all, Deal);
      return plan;
    }
    SortByHead(entries);
  } else if (tiling.split_keys > 0) {
    const bool one_domain = topology.domains.size() == 1;
    std::vector<Entry> ordered = entries;
    SortForOneCache(ordered, problem, topology.domains.front().cache_bytes);
    std::vector<WorkItem> items = ItemsOf(ordered);
    const bool split = SplitTail(items, workers, one_domain ? 0 : kLeastGainOverDomains, plan);
    if (one_domain && mapping == Mapping::kAuto) {
      plan.domains.front() = std::move(items);
      return plan;
    }
    if (split) {
      entries = EntriesOf(items, tiling);
      SortByHead(entries);
    }
  }

  if (mapping == Mapping::kBlockFirst || mapping == Mapping::kHeadFirst) {
    if (mapping == Mapping::kBlockFirst) SortBlockFirst(entries);
    Deal(entries, all);
    return plan;
  }

  InHomes(entries, problem.kv_heads, homes, all, [&](std::span<Entry> own, const Domains& domains) {
    Own(own, problem, mapping, domains);
  });
  return plan;
}

}  // namespace

int64_t CountItems(const Problem& problem, const Tiling& tiling, Phase phase) {
  const int32_t heads = tiling.HeadsPerItem(problem.group_size());
  int64_t blocks = 0;
  for (const Sequence& sequence : problem.sequences) {
    if (!phase.Has(sequence)) continue;
    const bool cut = tiling.split_keys > 0 && problem.batch_invariant;
    blocks += int64_t{CeilDiv(sequence.queries, tiling.QueriesPerItem(problem))} *
              (cut ? MostInvariantSplits(problem, sequence.queries, sequence.keys, tiling) : 1);
  }
  return blocks * problem.kv_heads * CeilDiv(problem.group_size(), heads);
}

int64_t CostOf(const WorkItem& item, const Tiling& tiling) {
  return int64_t{RoundUp(item.rows(), tiling.row_step)} *
         (CeilDiv(item.keys.size(), tiling.keys) + 1);
}

int64_t BytesPerKey(const Problem& problem) {
  const int32_t scale = problem.scaling == Scaling::kByToken ? sizeof(float) : 0;
  return problem.key_bytes() + scale + (problem.v_in_k ? 0 : problem.value_bytes() + scale);
}

Plan MakePlan(const Problem& problem, const Topology& topology, const Tiling& tiling,
              Mapping mapping, Phase phase) {
  Plan plan = PlaceItems(problem, topology, tiling, mapping, phase);
  std::ranges::stable_sort(plan.merges, std::greater(), &WorkItem::splits);
  return plan;
}

}  // namespace attnd::scheduler
