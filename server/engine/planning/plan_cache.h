// Keeps the last few plans, since every layer of a model sends a batch of the same shape.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "server/engine/planning/route.h"
#include "server/scheduler/models/cache_model.h"

namespace attnd::engine {

// A plan, with what else follows from a problem's shape.
struct Planned {
  Problem shape;  // Only what the plan and its traffic depend on is meaningful.
  scheduler::Mapping mapping = scheduler::Mapping::kAuto;
  scheduler::Phase phase = scheduler::Phase::All();
  Plan plan;
  double flops = 0;
  // Written once by the traffic meter, which then sets `modelled`.
  std::vector<scheduler::Traffic> traffic;
  std::atomic<bool> modelled = false;
  std::atomic<int64_t> uncounted_runs = 0;  // Those that wait for the model.

  // Of the lists that grow with the batch.
  int64_t bytes() const;
};

// For each pass, and null where it does not run or there is no sequence to plan.
using Plans = std::array<std::shared_ptr<Planned>, kPasses>;

// `problem` without the queries of the sequences that `phase` leaves out.
Problem OnlyPhase(Problem problem, scheduler::Phase phase);

// For one device. Thread-safe.
class PlanCache {
 public:
  explicit PlanCache(const Topology& topology) : topology_(topology) {}

  std::shared_ptr<Planned> Get(const Problem& problem, const Tiling& tiling,
                               scheduler::Mapping mapping,
                               scheduler::Phase phase = scheduler::Phase::All());
  Plans Get(const Problem& problem, const Route& route);

 private:
  const Topology& topology_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Planned>> plans_;  // The most recently used first.
  int64_t bytes_ = 0;
};

}  // namespace attnd::engine
