#include "server/engine/step/bound_step.h"

#include <algorithm>
#include <tuple>

#include "kernels/base/status_macros.h"
#include "server/scheduler/attention/shared_keys.h"

namespace attnd::engine {
namespace {

// A model has a few kinds of layer.
constexpr size_t kMostBindings = 8;
// The kernel of a larger plan takes far longer than planning it again.
constexpr int64_t kMostKeptItems = 1 << 14;

// All that the choice of kernels and their plans depend on, beside the group and the batch.
auto LayerKindOf(const Problem& p) {
  return std::tuple(p.dtype, p.q_heads, p.rules, HasPlainScale(p), p.softcap, p.sinks.empty(),
                    p.alibi_slopes.empty(), p.lists, p.bias, p.precision, p.batch_invariant);
}

}  // namespace

Binding::Binding(int32_t group, QueryUse use, Problem problem, store::Charge charge)
    : group_(group), use_(use), charge_(std::move(charge)), problem_(std::move(problem)) {}

bool Binding::Takes(int32_t group, QueryUse use, const Problem& options) const {
  return group == group_ && use == use_ && LayerKindOf(options) == LayerKindOf(problem_);
}

void Binding::UseTable(const store::Batch& batch, const PageTable& table) {
  if (use_ == QueryUse::kNone || table == nullptr || table == table_.lock()) return;
  table_.reset();
  plans_.reset();
  has_run_ = false;
  charge_.Remove(std::exchange(plan_bytes_, 0));
  store::PointIntoTable(batch, group_, problem_.sequences);
  problem_.shared.clear();
  if (use_ == QueryUse::kAttend && scheduler::MayShareKeys(problem_)) {
    problem_.shared = scheduler::FindSharedKeys(problem_, *table);
  }
  table_ = table;
}

std::optional<Plans> Binding::PlansForLayer() {
  if (plans_ || !std::exchange(has_run_, true) || plan_items_ > kMostKeptItems) return plans_;
  Plans plans = choice_.worker->Plan(problem_, choice_.route);
  int64_t bytes = 0;
  for (const std::shared_ptr<Planned>& planned : plans) bytes += planned ? planned->bytes() : 0;
  // Keeping them only saves time, so it must not take the room of a call that needs it.
  const store::Budget& budget = charge_.budget();
  const auto has_room = [](const store::Quota& quota) { return quota.used() < quota.limit() / 2; };
  if (has_room(budget.own) && has_room(budget.shared) && charge_.Add(bytes).ok()) {
    plan_bytes_ = bytes;
    plans_ = plans;
  }
  return plans;
}

absl::StatusOr<std::shared_ptr<const PlannedProjection>> BoundStep::Bind(
    const Projection& projection, const ProjectionPlacement& placement) {
  for (const auto& planned : projections_) {
    if (planned->projection == projection && planned->placement == placement) return planned;
  }
  ATTND_ASSIGN(Worker* const worker, engine_.router().FindWorker("pool", device()));
  if (!worker->layer_check().ok()) {
    return absl::UnimplementedError(absl::StrCat("fused layers failed their check at start: ",
                                                 worker->layer_check().message()));
  }
  ATTND_ASSIGN(auto planned, worker->projector().Choose(projection, placement));
  if (projections_.size() < kMostBindings && planned->layout.tiles() <= kMostKeptItems) {
    projections_.push_back(planned);
  }
  return planned;
}

absl::StatusOr<Choice> BoundStep::Choose(QueryUse use, const Problem& problem) const {
  if (use != QueryUse::kSelect) return engine_.router().Choose(problem, placed_->placement);
  ATTND_ASSIGN(Worker* const worker, engine_.router().FindWorker("pool", device()));
  if (worker->select_check().ok()) return Choice{worker};
  return absl::UnimplementedError(
      absl::StrCat("Select failed its check at start: ", worker->select_check().message()));
}

absl::StatusOr<Binding*> BoundStep::Bind(const store::Layer& layer, QueryUse use, Problem options) {
  store::DescribeLayer(batch().selection.pool->spec, layer, options);
  const auto known = std::ranges::find_if(
      bindings_, [&](const Binding& one) { return one.Takes(layer.group, use, options); });
  if (known != bindings_.end()) {
    options.sequences = std::move(known->problem_.sequences);
    options.shared = std::move(known->problem_.shared);
    known->problem_ = std::move(options);
    bindings_.splice(bindings_.begin(), bindings_, known);
    return &*known;
  }

  if (bindings_.size() == kMostBindings) bindings_.pop_back();
  store::Charge charge(batch().charge.budget());
  if (use != QueryUse::kNone) {
    ATTND_TRY(charge.Add(std::ssize(batch().sequences) * int64_t{sizeof(Sequence)}));
    options.sequences = batch().sequences;
  }
  ATTND_ASSIGN(const Choice choice, Choose(use, options));
  ATTND_ASSIGN(const int64_t items, CheckPlanSizes(options, choice.route));
  Binding& made = bindings_.emplace_front(layer.group, use, std::move(options), std::move(charge));
  made.choice_ = choice;
  made.plan_items_ = items;
  return &made;
}

}  // namespace attnd::engine
