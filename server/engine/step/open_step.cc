#include "server/engine/step/open_step.h"

#include "kernels/base/status_macros.h"

namespace attnd::engine {

OpenStep::OpenStep(Engine& engine, std::unique_ptr<PlacedBatch> placed, store::WriteOrder order)
    : order_(order),
      first_(engine, std::move(placed)),
      held_(first_.batch().selection),
      transaction_(held_, first_.batch(), order) {}

absl::StatusOr<bool> OpenStep::Enter(std::function<void()> wake) {
  const bool server_pages = held_.pool().spec.server_pages;
  return held_.Enter(server_pages ? std::nullopt : std::optional(order_.writer), std::move(wake));
}

absl::Status OpenStep::Replace(std::unique_ptr<PlacedBatch> placed) {
  const store::Batch& given = placed->batch;
  const store::Batch& own = first_.batch();
  if (given.selection.pool != own.selection.pool ||
      given.selection.sequences != own.selection.sequences || given.appends != own.appends) {
    return Invalid("a layer's own batch must have the step's pool, sequences and new tokens");
  }
  other_.emplace(first_.engine(), std::move(placed));
  return absl::OkStatus();
}

absl::Status OpenStep::Add(LayerWork& layer) {
  ATTND_TRY(layer.MakeRoom());
  ATTND_TRY(layer.Reserve(held_));
  transaction_.Add(layer.reserved());
  return absl::OkStatus();
}

}  // namespace attnd::engine
