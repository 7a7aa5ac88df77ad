// Cuts a problem into work items and places them on cache domains. Pure functions.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/api/topology.h"

namespace attnd::scheduler {

// A "head" here is one KV head of one sequence: the items that read the same K/V. Its query blocks
// are numbered longest first.
enum class Mapping : uint8_t {
  // Each domain owns a range of heads. It takes them in groups whose K/V fit its cache, and runs
  // the longest items of a group first, so that its workers end together.
  kAuto,
  // Block 0 of every head, then block 1, dealt over all domains.
  kBlockFirst,
  // The same order, with each domain owning a range of heads.
  kSwizzledBlockFirst,
  // Every block of head 0, dealt over all domains, then head 1.
  kHeadFirst,
  // Each domain owns a range of heads, and finishes one before its next.
  kSwizzledHeadFirst,
};

inline constexpr std::array kMappings = {Mapping::kAuto, Mapping::kBlockFirst,
                                         Mapping::kSwizzledBlockFirst, Mapping::kHeadFirst,
                                         Mapping::kSwizzledHeadFirst};

// Which of a problem's sequences a plan covers, by their queries. One with none is in no phase.
struct Phase {
  int32_t least_queries = 1;
  int32_t most_queries = kMaxTokens;

  static constexpr Phase All() { return {}; }
  static constexpr Phase Decode(int32_t crossover = kMaxDecodeQueries) { return {1, crossover}; }
  static constexpr Phase Prefill(int32_t crossover = kMaxDecodeQueries) { return {crossover + 1}; }

  bool decodes() const { return most_queries < kMaxTokens; }
  bool Has(const Sequence& sequence) const {
    return sequence.queries >= least_queries && sequence.queries <= most_queries;
  }
  bool operator==(const Phase&) const = default;
};

// The most items in a plan: 128 MiB of them.
inline constexpr int64_t kMaxItems = int64_t{1} << 22;

// The size of the plan that MakePlan would give, found without building it. Where split-K is
// possible it is an estimate, and the plan may have a few more items for each worker.
int64_t CountItems(const Problem& problem, const Tiling& tiling, Phase phase = Phase::All());

// An item's time in arbitrary units: padded rows times steps, with one step for its start and end.
int64_t CostOf(const WorkItem& item, const Tiling& tiling);

// Bytes of K and V that one key of one head holds.
int64_t BytesPerKey(const Problem& problem);

// Every row is in exactly one item or one set of splits, and the items are the same under every
// mapping. Each domain gets a share of the cost in proportion to its workers. But a domain that
// owns heads owns only those whose pages its home (its NUMA node) holds, by DivideHeads, so homes
// get equal shares.
Plan MakePlan(const Problem& problem, const Topology& topology, const Tiling& tiling,
              Mapping mapping, Phase phase = Phase::All());

}  // namespace attnd::scheduler
