#include "server/engine/planning/plan_cache.h"

#include <algorithm>
#include <span>
#include <tuple>

namespace attnd::engine {
namespace {

constexpr size_t kMostPlans = 16;
// Of them all. The kernel of a larger plan takes far longer than planning it again.
constexpr int64_t kMostPlanBytes = 8 << 20;

auto ShapeOf(const Problem& p) {
  return std::tie(p.dtype, p.q_heads, p.kv_heads, p.key_dim, p.value_dim, p.v_in_k, p.rules,
                  p.batch_invariant, p.page_size, p.quantized, p.scaling, p.lists, p.sequences,
                  p.shared);
}

}  // namespace

int64_t Planned::bytes() const {
  return static_cast<int64_t>((plan.size() + plan.merges.size()) * sizeof(WorkItem) +
                              std::span(plan.members).size_bytes() +
                              std::span(shape.sequences).size_bytes());
}

Problem OnlyPhase(Problem problem, scheduler::Phase phase) {
  for (Sequence& sequence : problem.sequences) {
    if (!phase.Has(sequence)) sequence.queries = 0;
  }
  return problem;
}

std::shared_ptr<Planned> PlanCache::Get(const Problem& problem, const Tiling& tiling,
                                        scheduler::Mapping mapping, scheduler::Phase phase) {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find_if(plans_, [&](const std::shared_ptr<Planned>& planned) {
    return planned->mapping == mapping && planned->phase == phase &&
           planned->plan.tiling == tiling && ShapeOf(planned->shape) == ShapeOf(problem);
  });
  if (found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
    return plans_.front();
  }
  lock.unlock();

  auto planned = std::make_shared<Planned>();
  planned->shape = problem;
  planned->mapping = mapping;
  planned->phase = phase;
  planned->plan = scheduler::MakePlan(problem, topology_, tiling, mapping, phase);
  planned->flops = FlopsOf(OnlyPhase(problem, phase));
  if (planned->bytes() <= kMostPlanBytes) {
    lock.lock();
    plans_.push_front(planned);
    bytes_ += planned->bytes();
    while (plans_.size() > kMostPlans || bytes_ > kMostPlanBytes) {
      bytes_ -= plans_.back()->bytes();
      plans_.pop_back();
    }
  }
  return planned;
}

Plans PlanCache::Get(const Problem& problem, const Route& route) {
  Plans plans;
  if (problem.paged() && problem.sequences.empty()) return plans;
  for (size_t pass = 0; pass < kPasses; ++pass) {
    const std::optional<scheduler::Phase> phase = route.Runs(pass);
    if (!phase) continue;
    plans[pass] = Get(problem, route.TilingFor(problem, pass), route.MappingOf(pass), *phase);
  }
  return plans;
}

}  // namespace attnd::engine
