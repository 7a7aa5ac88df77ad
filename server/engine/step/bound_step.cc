#include "server/engine/step/bound_step.h"

#include <algorithm>
#include <tuple>

#include "kernels/base/status_macros.h"
#include "server/scheduler/attention/shared_keys.h"

namespace attnd::engine {
namespace {

// A model has one or two kinds of layer.
constexpr size_t kMostBindings = 8;

// All that the choice of kernels and their plans depend on, beside the group and the batch.
auto LayerKindOf(const Problem& p) {
  return std::tuple(p.dtype, p.q_heads, p.rules, HasPlainScale(p), p.softcap, p.sinks.empty(),
                    p.alibi_slopes.empty(), p.precision, p.batch_invariant);
}

}  // namespace

Binding::Binding(const store::StepSpec& spec, Problem problem, store::Charge charge)
    : group_(spec.layer->group),
      attends_(spec.attends),
      charge_(std::move(charge)),
      problem_(std::move(problem)) {}

bool Binding::Takes(const store::StepSpec& spec, const Problem& options) const {
  return spec.layer->group == group_ && spec.attends == attends_ &&
         LayerKindOf(options) == LayerKindOf(problem_);
}

void Binding::UseTable(const store::Batch& batch, const PageTable& table) {
  if (!attends_ || table == nullptr || table == table_.lock()) return;
  table_.reset();
  store::PointIntoTable(batch, group_, problem_.sequences);
  problem_.shared.clear();
  if (scheduler::MayShareKeys(problem_)) {
    problem_.shared = scheduler::FindSharedKeys(problem_, *table);
  }
  table_ = table;
}

absl::StatusOr<Binding*> BoundStep::Bind(const store::StepSpec& spec, Problem options) {
  store::DescribeLayer(batch().selection.pool->spec, *spec.layer, options);
  const auto known =
      std::ranges::find_if(bindings_, [&](const Binding& one) { return one.Takes(spec, options); });
  if (known != bindings_.end()) {
    options.sequences = std::move(known->problem_.sequences);
    options.shared = std::move(known->problem_.shared);
    known->problem_ = std::move(options);
    bindings_.splice(bindings_.begin(), bindings_, known);
    return &*known;
  }

  if (bindings_.size() == kMostBindings) bindings_.pop_back();
  store::Charge charge(batch().charge.budget());
  if (spec.attends) {
    ATTND_TRY(charge.Add(std::ssize(batch().sequences) * int64_t{sizeof(Sequence)}));
    options.sequences = batch().sequences;
  }
  ATTND_ASSIGN(const Choice choice, engine_.router().Choose(options, placed_->placement));
  ATTND_ASSIGN(const int64_t items, CheckPlanSizes(options, choice.route));
  Binding& made = bindings_.emplace_front(spec, std::move(options), std::move(charge));
  made.choice_ = choice;
  made.plan_items_ = items;
  return &made;
}

}  // namespace attnd::engine
