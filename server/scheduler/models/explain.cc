#include "server/scheduler/models/explain.h"

#include <algorithm>

namespace attnd::scheduler {
namespace {

// Extends the last range where the head continues it. A step other than 1 takes three heads to
// establish.
void AddHead(std::vector<HeadSeries>& ranges, int64_t head) {
  const size_t count = ranges.size();
  if (count >= 1 && ranges.back().last + ranges.back().step == head) {
    ranges.back().last = head;
    return;
  }
  if (count >= 2) {
    HeadSeries& before = ranges[count - 2];
    const HeadSeries last = ranges.back();
    if (before.first == before.last && last.first == last.last &&
        last.first - before.first == head - last.first) {
      before = {before.first, head, head - last.first};
      ranges.pop_back();
      return;
    }
  }
  if (count < kMaxHeadRanges) ranges.push_back({head, head, 1});
}

void ListHeads(const Problem& problem, const std::vector<WorkItem>& items, DomainSummary& domain) {
  std::vector<bool> runs(problem.sequences.size() * problem.q_heads);
  for (const WorkItem& item : items) {
    std::fill_n(runs.begin() + int64_t{item.sequence} * problem.q_heads + item.first_head,
                item.heads, true);
  }
  for (int64_t head = 0; head < std::ssize(runs); ++head) {
    if (!runs[head]) continue;
    ++domain.head_count;
    AddHead(domain.heads, head);
  }
}

}  // namespace

MappingSummary Summarize(const Problem& problem, const Topology& topology, const Tiling& tiling,
                         Mapping mapping) {
  const Plan plan = MakePlan(problem, topology, tiling, mapping);
  const std::vector<Traffic> traffic = ModelTraffic(problem, topology, plan, kExplainedReads);
  MappingSummary summary{.mapping = mapping, .traffic = Total(traffic)};
  double total_cost = 0;
  for (size_t index = 0; index < plan.domains.size(); ++index) {
    const std::vector<WorkItem>& items = plan.domains[index];
    DomainSummary domain{.items = std::ssize(items), .traffic = traffic[index]};
    for (const WorkItem& item : items)
      domain.cost_share += static_cast<double>(CostOf(item, tiling));
    total_cost += domain.cost_share;
    ListHeads(problem, items, domain);
    summary.domains.push_back(std::move(domain));
  }
  for (DomainSummary& domain : summary.domains) domain.cost_share /= std::max(total_cost, 1.0);
  return summary;
}

}  // namespace attnd::scheduler
