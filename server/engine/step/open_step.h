// A step over many layers that commits as a whole, or is undone as a whole.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "server/engine/step/layer_work.h"
#include "server/store/kv/transaction.h"

namespace attnd::engine {

// It has its sequences to itself from Enter on. Destroying it undoes what is not committed, and no
// layer may be on the device by then. For one thread.
class OpenStep {
 public:
  OpenStep(Engine& engine, std::unique_ptr<PlacedBatch> placed, store::WriteOrder order);

  // As SequenceLock::Enter.
  absl::StatusOr<bool> Enter(std::function<void()> wake);
  // In its turn: takes the pages of all layers, and copies those that are shared, which blocks.
  absl::Status Reserve() { return transaction_.Reserve(); }

  const store::WriteOrder& order() const { return order_; }
  // What the next layer is bound to.
  BoundStep& bound() { return other_ ? *other_ : first_; }
  // Gives later layers a batch with other masks or queries. No layer may be on the device.
  absl::Status Replace(std::unique_ptr<PlacedBatch> placed);

  // Reserves a layer, and counts it as written.
  absl::Status Add(LayerWork& layer);
  void Commit() { transaction_.Commit(); }

 private:
  const store::WriteOrder order_;
  BoundStep first_;
  std::optional<BoundStep> other_;
  store::SequenceLock held_;
  store::Transaction transaction_;
};

}  // namespace attnd::engine
