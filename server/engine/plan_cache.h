// Keeps the last few plans, since every layer of a model sends a batch of the same shape.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "server/scheduler/cache_model.h"
#include "server/scheduler/scheduler.h"

namespace attnd::engine {

// A plan, with what else follows from a problem's shape.
struct Planned {
  Problem shape;  // Only what the plan and its traffic depend on is meaningful.
  scheduler::Mapping mapping = scheduler::Mapping::kAuto;
  Plan plan;
  double flops = 0;
  // Written once by the traffic meter, which then sets `modelled`.
  std::vector<scheduler::Traffic> traffic;
  std::atomic<bool> modelled = false;
};

// For one device. Thread-safe.
class PlanCache {
 public:
  explicit PlanCache(const Topology& topology) : topology_(topology) {}

  std::shared_ptr<Planned> Get(const Problem& problem, const Tiling& tiling,
                               scheduler::Mapping mapping);

 private:
  const Topology& topology_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Planned>> plans_;  // The most recently used first.
};

}  // namespace attnd::engine
