#include "server/store/kv/transaction.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace attnd::store {

absl::Status Transaction::ReserveGroups(StepSpec::Scope scope) {
  const Pool& pool = held_.pool();
  groups_.clear();
  for (const Layer& layer : pool.layout.layers) {
    if (layer.rank != 0) continue;
    // Which keys a layer sees in a caller's pool depends on its options.
    const bool attends = pool.spec.server_pages && batch_.queries() > 0;
    Tensors unused;
    Step& step =
        groups_.emplace_back(held_, batch_, StepSpec{&layer, attends, true, order_, scope});
    ATTND_TRY(step.Reserve({.window_left = pool.spec.groups[layer.group].window_left}, unused));
  }
  return absl::OkStatus();
}

absl::Status Transaction::Reserve() {
  // A group frees the pages that have left its window, and another's refusal could not undo that.
  if (held_.pool().spec.groups.size() > 1) ATTND_TRY(ReserveGroups(StepSpec::Scope::kCheck));
  ATTND_TRY(ReserveGroups(StepSpec::Scope::kPages));
  for (const Step& group : groups_) {
    if (group.needs_copies()) ATTND_TRY(group.CopySharedPages());
  }
  return absl::OkStatus();
}

void Transaction::Add(Step& layer) {
  if (!layer.spec().appends) return;
  if (std::ranges::count(written_, layer.spec().layer) == 0) written_.push_back(layer.spec().layer);
  layer.Lengthen();
}

void Transaction::Commit() {
  for (Step& group : groups_) {
    const int32_t number = group.spec().layer->group;
    if (std::ranges::count(written_, number, &Layer::group) > 0) group.Commit();
  }
  written_.clear();
}

Transaction::~Transaction() {
  for (const Layer* layer : written_) {
    for (size_t i = 0; i < batch_.appends.size(); ++i) {
      held_.sequences()[i]->lengths[layer->index] = batch_.appends[i].position;
    }
  }
}

}  // namespace attnd::store
