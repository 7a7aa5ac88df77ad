// One layer of a step, from its tensors to the work that a device is given.
#pragma once

#include <optional>
#include <vector>

#include "server/engine/step/bound_step.h"
#include "server/engine/step/kept_selection.h"

namespace attnd::engine {

struct LayerSelect {
  Selector selector;
  SelectTensors tensors;
};

// What it points to is borrowed until the device has ended its work.
struct LayerInputs {
  QueryUse query_use() const {
    if (select) return QueryUse::kSelect;
    return spec.attends ? QueryUse::kAttend : QueryUse::kNone;
  }

  store::StepSpec spec;
  Tensors tensors;                        // q, k, v, the outputs, indices and the bias.
  std::optional<LayerProjections> fused;  // For a fused step that has tokens.
  std::optional<LayerSelect> select;
  // Unless it is null, `select` leaves its result there, and attention takes its indices from it.
  KeptSelection* kept = nullptr;
};

class LayerWork {
 public:
  // `binding` is what the step has just given for the layer.
  LayerWork(BoundStep& step, Binding& binding, LayerInputs inputs)
      : engine_(step.engine()),
        batch_(step.batch()),
        binding_(binding),
        inputs_(std::move(inputs)) {}

  Worker& worker() const { return *binding_.choice().worker; }

  // Tensors in regions take no room in the queue, but what the server makes for the layer does.
  absl::Status Admit(const Requester& requester) const;
  std::optional<uint64_t> writer() const;
  // A Select that keeps its result may need memory before Reserve. Making that blocks.
  bool needs_room() const;
  absl::Status MakeRoom();
  // Checks the layer against the state, and finds its pages and plans. The store's step is undone
  // with this object, unless it has been committed.
  absl::Status Reserve(const store::SequenceLock& held);

  // These are for after Reserve. The work borrows this object.
  store::Step& reserved() const { return *reserved_; }
  Work TakeWork();

 private:
  Engine& engine_;
  store::Batch& batch_;
  Binding& binding_;
  LayerInputs inputs_;
  std::unique_ptr<store::Step> reserved_;
  std::optional<Plans> plans_;
  KeptSelection::Storage selection_;
  std::vector<Slot> nowhere_;  // The slots of a fused step that is a retry.
};

}  // namespace attnd::engine
