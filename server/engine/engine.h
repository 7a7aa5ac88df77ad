// Chooses a device and a kernel for each call, and runs it there.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/engine/admission.h"
#include "server/engine/task_queue.h"
#include "server/engine/worker.h"
#include "server/scheduler/explain.h"

namespace attnd::engine {

struct EngineOptions {
  int64_t max_queue_bytes = int64_t{4} << 30;
  Seconds check_limit{60};  // For one kernel. A first launch may have to compile its PTX.
};

// The caller's wishes. An empty name leaves the choice to the engine.
struct Placement {
  std::string device;
  std::string kernel;
  scheduler::Mapping mapping = scheduler::Mapping::kAuto;
};

struct Explanation {
  std::string device;
  std::string kernel;
  Topology topology;
  Tiling tiling;
  std::vector<scheduler::MappingSummary> mappings;  // All of them.
};

// All methods are thread-safe, and only Start blocks.
class Engine {
 public:
  // Fails when a device has no kernel that passes its check.
  static absl::StatusOr<std::unique_ptr<Engine>> Start(std::vector<Backend> backends,
                                                       const EngineOptions& options,
                                                       telemetry::Metrics& metrics);
  Engine(const EngineOptions& options, telemetry::Metrics& metrics)
      : admission_(options.max_queue_bytes, metrics.QueueBytes()) {}

  const std::vector<std::unique_ptr<Worker>>& workers() const { return workers_; }
  Admission& admission() { return admission_; }

  // These two either refuse the call, or return OK and call `done` later.
  absl::Status Attend(const Placement& placement, AttendCall call);
  // `preset` names a topology, or is empty. `problem` is borrowed until `done`.
  absl::Status Explain(const Problem& problem, const std::string& preset,
                       const Placement& placement, const std::stop_token& stop,
                       std::function<void(absl::StatusOr<Explanation>)> done);

  // Call after a stop request, to end the stopped calls that are still waiting.
  void FlushStopped();

 private:
  struct Route {
    Worker* worker = nullptr;
    const Kernel* kernel = nullptr;
  };
  absl::StatusOr<Route> Choose(const Problem& problem, const Placement& placement) const;
  absl::StatusOr<Explanation> Target(const Problem& problem, const std::string& preset,
                                     const Placement& placement) const;

  Admission admission_;
  std::vector<std::unique_ptr<Worker>> workers_;
  TaskQueue explainer_{1};
};

}  // namespace attnd::engine
