// Takes a layer that is a call of its own through its stages: its turn, the client's event, room
// for a selection, the pages, the copies of shared ones, the device, and the commit. No stage
// blocks while it waits.
#pragma once

#include <memory>

#include "server/engine/step/layer_work.h"

namespace attnd::engine {

// What it points to is borrowed until `done`.
struct LayerCall {
  const Signal* signal = nullptr;
  std::stop_token stop;
  Requester requester;
  Done done;  // May destroy the LayerRun. The step has been committed or undone by then.
};

class LayerRun {
 public:
  LayerRun(BoundStep& step, std::unique_ptr<LayerWork> work, LayerCall call)
      : engine_(step.engine()),
        selection_(step.batch().selection),
        call_(std::move(call)),
        work_(std::move(work)) {}

  // Either refuses the layer, or returns OK and calls `done`, perhaps before it returns.
  absl::Status Start();

 private:
  void AwaitInputs(Thread thread);
  void Reserve(Thread thread);
  void MakeRoom();
  void CopySharedPages();
  void Submit(Thread thread);
  void End(const absl::StatusOr<Report>& result);

  Engine& engine_;
  const store::Selection& selection_;
  LayerCall call_;
  std::unique_ptr<store::SequenceLock> held_;
  std::unique_ptr<LayerWork> work_;
};

}  // namespace attnd::engine
