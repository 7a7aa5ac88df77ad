// Takes one layer of a step through its stages: its turn, the client's event, the pages, the copies
// of shared ones, the device, and the commit. No stage blocks while it waits.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/engine/step/bound_step.h"

namespace attnd::engine {

// What it points to is borrowed until `done`.
struct LayerCall {
  store::StepSpec spec;
  Tensors tensors;                        // q, k, v and the outputs.
  std::optional<LayerProjections> fused;  // In their place, for a fused step that has tokens.
  const Signal* signal = nullptr;
  std::stop_token stop;
  Requester requester;
  Done done;  // May destroy the LayerRun. The step has been committed or undone by then.
};

class LayerRun {
 public:
  // `binding` is what the step has just given for the call's layer.
  LayerRun(BoundStep& step, Binding& binding, LayerCall call)
      : engine_(step.engine()), batch_(step.batch()), binding_(binding), call_(std::move(call)) {}

  // Either refuses the layer, or returns OK and calls `done`, perhaps before it returns.
  absl::Status Start();

 private:
  absl::Status Admit() const;
  void AwaitInputs(Thread thread);
  void Reserve(Thread thread);
  void CopySharedPages();
  void Submit(Thread thread);
  void End(const absl::StatusOr<Report>& result);

  Engine& engine_;
  store::Batch& batch_;
  Binding& binding_;
  LayerCall call_;
  std::unique_ptr<store::SequenceLock> held_;
  std::unique_ptr<store::Step> step_;
  std::optional<Plans> plans_;
  std::vector<Slot> nowhere_;  // The slots of a fused step that is a retry.
};

}  // namespace attnd::engine
