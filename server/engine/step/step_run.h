// Takes one step through its stages: its turn, the client's event, the pages, the copies of shared
// ones, the device, and the commit. No stage blocks while it waits.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/engine/engine.h"
#include "server/store/kv/step.h"

namespace attnd::engine {

// What it points to is borrowed until `done`.
struct StepCall {
  store::Batch* batch = nullptr;
  store::StepSpec spec;
  Problem problem;                        // Its type, heads and options.
  Tensors tensors;                        // q, k, v and the outputs.
  std::optional<LayerProjections> layer;  // In their place, for a fused step that has tokens.
  const Signal* signal = nullptr;
  std::stop_token stop;
  Requester requester;
  Done done;  // May destroy the StepRun. The step has been committed or undone by then.
};

class StepRun {
 public:
  StepRun(Engine& engine, StepCall call) : engine_(engine), call_(std::move(call)) {}

  // Either refuses the step, or returns OK and calls `done`, perhaps before it returns.
  absl::Status Start(const Placement& placement);

 private:
  void AwaitInputs(Thread thread);
  void Reserve(Thread thread);
  void FindSharedKeys();
  void CopySharedPages();
  void Submit(Thread thread);
  void End(const absl::StatusOr<Report>& result);

  Engine& engine_;
  StepCall call_;
  Choice choice_;
  std::unique_ptr<store::SequenceLock> held_;
  std::unique_ptr<store::Step> step_;
  std::vector<Slot> nowhere_;  // The slots of a fused step that is a retry.
};

}  // namespace attnd::engine
