// Predicts what a plan's reads do in each domain's cache. Pure functions.
//
// A domain's workers start its items in waves, and drift apart: each step, one that is chosen at
// random, from a fixed seed, reads its next tile of K and V. The cache is fully associative, holds
// whole tiles and evicts the least recently used. Q is read once and misses. Writes do not count.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/api/topology.h"

namespace attnd::scheduler {

struct Traffic {
  double hit_bytes = 0;
  double miss_bytes = 0;

  double hit_rate() const { return hit_bytes == 0 ? 0 : hit_bytes / (hit_bytes + miss_bytes); }
};

Traffic Total(std::span<const Traffic> domains);

// Returns each domain's traffic. The bytes read are exact. When the plan has more than `max_reads`
// tile reads, the hit rate comes from evenly spaced stretches of it that hold about that many, so
// the time taken is bounded by the plan's size plus some 20 ns for each of `max_reads`.
std::vector<Traffic> ModelTraffic(const Problem& problem, const Topology& topology,
                                  const Plan& plan, int64_t max_reads);

}  // namespace attnd::scheduler
