// Sums up a mapping's plan for a person. Pure functions.
#pragma once

#include <cstdint>
#include <vector>

#include "server/scheduler/attention/scheduler.h"
#include "server/scheduler/models/cache_model.h"

namespace attnd::scheduler {

// first, first + step, ..., last. Query head h of sequence s is s * q_heads + h.
struct HeadSeries {
  int64_t first = 0;
  int64_t last = 0;
  int64_t step = 1;

  bool operator==(const HeadSeries&) const = default;
};

inline constexpr size_t kMaxHeadRanges = 256;
// The most tile reads that are replayed for a mapping.
inline constexpr int64_t kExplainedReads = 1 << 24;

struct DomainSummary {
  int64_t items = 0;
  double cost_share = 0;
  int64_t head_count = 0;
  std::vector<HeadSeries> heads;  // The first kMaxHeadRanges.
  Traffic traffic;
};

struct MappingSummary {
  Mapping mapping = Mapping::kAuto;
  std::vector<DomainSummary> domains;
  Traffic traffic;
};

// Takes up to about a second.
MappingSummary Summarize(const Problem& problem, const Topology& topology, const Tiling& tiling,
                         Mapping mapping);

}  // namespace attnd::scheduler
