// One layer of a step, from its tensors to the work that a device is given.
#pragma once

#include <optional>
#include <vector>

#include "server/engine/step/bound_step.h"

namespace attnd::engine {

// What it points to is borrowed until the device has ended its work.
struct LayerInputs {
  store::StepSpec spec;
  Tensors tensors;                        // q, k, v and the outputs.
  std::optional<LayerProjections> fused;  // In their place, for a fused step that has tokens.
};

class LayerWork {
 public:
  // `binding` is what the step has just given for the layer.
  LayerWork(BoundStep& step, Binding& binding, LayerInputs inputs)
      : batch_(step.batch()), binding_(binding), inputs_(std::move(inputs)) {}

  Worker& worker() const { return *binding_.choice().worker; }

  // Tensors in regions take no room in the queue, but what the server makes for the layer does.
  absl::Status Admit(const Requester& requester) const;
  std::optional<uint64_t> writer() const;
  // Checks the layer against the state, and finds its pages and plans. The store's step is undone
  // with this object, unless it has been committed.
  absl::Status Reserve(const store::SequenceLock& held);

  // These are for after Reserve. The work borrows this object.
  store::Step& reserved() const { return *reserved_; }
  Work TakeWork();

 private:
  store::Batch& batch_;
  Binding& binding_;
  LayerInputs inputs_;
  std::unique_ptr<store::Step> reserved_;
  std::optional<Plans> plans_;
  std::vector<Slot> nowhere_;  // The slots of a fused step that is a retry.
};

}  // namespace attnd::engine
