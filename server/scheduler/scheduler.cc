#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <span>
#include <vector>

#include "server/scheduler/key_parts.h"

namespace attnd::scheduler {
namespace {

struct Entry {
  WorkItem item;
  int64_t cost = 0;
  int32_t block = 0;  // Its query block's rank in its head, longest first.
};

int32_t HeadsPerItem(const Problem& problem, const Tiling& tiling) {
  return tiling.fold_heads ? std::min(problem.group_size(), tiling.rows) : 1;
}

void SortLongestFirst(std::span<Entry> entries) {
  std::ranges::stable_sort(entries, std::greater(), &Entry::cost);
}

void SortBlockFirst(std::span<Entry> entries) {
  std::ranges::stable_sort(entries, std::less(), &Entry::block);
}

// A sequence's query blocks, longest first. They are the same for all of its heads.
std::vector<Entry> QueryBlocks(const Problem& problem, const Tiling& tiling, int32_t index) {
  const Sequence& sequence = problem.sequences[index];
  const Visibility visibility(problem.rules);
  const int32_t heads = HeadsPerItem(problem, tiling);
  const int32_t step = tiling.rows / heads;
  std::vector<Entry> blocks;
  for (int32_t first = 0; first < sequence.queries; first += step) {
    const int32_t queries = std::min(step, sequence.queries - first);
    const WorkItem item{.sequence = index,
                        .heads = heads,
                        .first_query = first,
                        .queries = queries,
                        .keys = visibility.KeysOf(sequence, first, queries)};
    blocks.push_back({.item = item, .cost = CostOf(item, tiling)});
  }
  SortLongestFirst(blocks);
  return blocks;
}

std::vector<Entry> ListHeadFirst(const Problem& problem, const Tiling& tiling, Cover cover) {
  const int32_t group = problem.group_size();
  const int32_t heads = HeadsPerItem(problem, tiling);
  std::vector<Entry> entries;
  entries.reserve(CountItems(problem, tiling, cover));
  for (int32_t index = 0; index < std::ssize(problem.sequences); ++index) {
    if (!Covers(cover, problem.sequences[index])) continue;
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

bool IsDecoding(const Sequence& sequence) { return sequence.queries <= kMaxDecodeQueries; }

void CutEachAlone(const Problem& problem, std::vector<Entry>& entries, Plan& plan) {
  std::vector<Entry> cut;
  std::vector<WorkItem> parts;
  for (const Entry& entry : entries) {
    parts.clear();
    if (IsDecoding(problem.sequences[entry.item.sequence])) {
      CutAlone(entry.item, parts, plan);
    } else {
      parts.push_back(entry.item);
    }
    for (const WorkItem& part : parts)
      cut.push_back({part, CostOf(part, plan.tiling), entry.block});
  }
  entries = std::move(cut);
}

// A part counts as a block of its head.
void Balance(const Problem& problem, const Topology& topology, std::vector<Entry>& entries,
             Plan& plan) {
  std::vector<WorkItem> items(entries.size());
  std::ranges::transform(entries, items.begin(), &Entry::item);
  entries.clear();
  const int32_t workers = topology.workers() * plan.tiling.items_per_worker;
  for (const WorkItem& part : CutToBalance(problem, std::move(items), workers, plan)) {
    entries.push_back({part, CostOf(part, plan.tiling), part.part});
  }
}

// Gives each entry to the domain with the least cost for each worker. With equal costs that is
// round-robin, which is how a GPU deals out workgroups.
void Deal(std::span<const Entry> entries, const Topology& topology, Plan& plan) {
  std::vector<double> load(topology.domains.size());
  for (const Entry& entry : entries) {
    const auto domain = std::ranges::min_element(load) - load.begin();
    load[domain] += static_cast<double>(entry.cost) / topology.domains[domain].workers;
    plan.domains[domain].push_back(entry.item);
  }
}

// Cuts the entries into one range for each domain by cost. A cut may fall inside a head, so that no
// domain idles when heads are few or uneven.
std::vector<std::span<Entry>> Cut(std::span<Entry> entries, const Topology& topology) {
  double total = 0;
  for (const Entry& entry : entries) total += static_cast<double>(entry.cost);
  std::vector<std::span<Entry>> ranges;
  double target = 0;
  double taken = 0;
  for (const CacheDomain& domain : topology.domains) {
    target += total * domain.workers / topology.workers();
    size_t count = 0;
    for (; count < entries.size(); ++count) {
      const auto cost = static_cast<double>(entries[count].cost);
      if (taken + cost / 2 > target && &domain != &topology.domains.back()) break;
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

}  // namespace

bool Covers(Cover cover, const Sequence& sequence) {
  return sequence.queries > 0 &&
         (cover == Cover::kAll || IsDecoding(sequence) == (cover == Cover::kDecode));
}

int64_t CountItems(const Problem& problem, const Tiling& tiling, Cover cover) {
  const int32_t heads = HeadsPerItem(problem, tiling);
  int64_t blocks = 0;
  for (const Sequence& sequence : problem.sequences) {
    if (!Covers(cover, sequence)) continue;
    const bool cut = tiling.split_keys > 0 && problem.batch_invariant && IsDecoding(sequence);
    blocks += int64_t{CeilDiv(sequence.queries, tiling.rows / heads)} *
              (cut ? MostPartsAlone(sequence.keys, tiling) : 1);
  }
  return blocks * problem.kv_heads * CeilDiv(problem.group_size(), heads);
}

int64_t CostOf(const WorkItem& item, const Tiling& tiling) {
  return int64_t{RoundUp(item.rows(), tiling.row_step)} *
         (CeilDiv(item.keys.size(), tiling.keys) + 1);
}

int64_t BytesPerKey(const Problem& problem) {
  return int64_t{problem.key_dim + (problem.v_in_k ? 0 : problem.value_dim)} *
         SizeOf(problem.kv_dtype());
}

Plan MakePlan(const Problem& problem, const Topology& topology, const Tiling& tiling,
              Mapping mapping, Cover cover) {
  std::vector<Entry> entries = ListHeadFirst(problem, tiling, cover);
  Plan plan{.tiling = tiling};
  plan.domains.resize(topology.domains.size());
  const auto decoding = [&](const Entry& entry) {
    return IsDecoding(problem.sequences[entry.item.sequence]);
  };
  if (tiling.split_keys > 0 && problem.batch_invariant) {
    CutEachAlone(problem, entries, plan);
  } else if (tiling.split_keys > 0 && std::ranges::all_of(entries, decoding)) {
    Balance(problem, topology, entries, plan);
    if (mapping == Mapping::kAuto) {
      // Decode reads each key once, so only the order in which workers come free matters.
      Deal(entries, topology, plan);
      return plan;
    }
    std::ranges::stable_sort(entries, std::less(), [](const Entry& entry) {
      return std::pair(entry.item.sequence, entry.item.kv_head);
    });
  }

  if (mapping == Mapping::kBlockFirst || mapping == Mapping::kHeadFirst) {
    if (mapping == Mapping::kBlockFirst) SortBlockFirst(entries);
    Deal(entries, topology, plan);
    return plan;
  }

  const std::vector<std::span<Entry>> ranges = Cut(entries, topology);
  for (size_t domain = 0; domain < ranges.size(); ++domain) {
    if (mapping == Mapping::kSwizzledBlockFirst) SortBlockFirst(ranges[domain]);
    if (mapping == Mapping::kAuto) {
      SortWithinCacheGroups(ranges[domain], problem, topology.domains[domain].cache_bytes);
    }
    plan.domains[domain].reserve(ranges[domain].size());
    for (const Entry& entry : ranges[domain]) plan.domains[domain].push_back(entry.item);
  }
  return plan;
}

}  // namespace attnd::scheduler
