// Chooses a device and kernels for each call, and runs it there.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/base/task_queue.h"
#include "server/engine/admission.h"
#include "server/engine/signal_watcher.h"
#include "server/engine/tuner.h"
#include "server/engine/worker.h"
#include "server/scheduler/explain.h"
#include "server/store/store.h"

namespace attnd::engine {

struct EngineOptions {
  int64_t max_queue_bytes = int64_t{4} << 30;
  Seconds check_limit{60};     // For one kernel. A first launch may have to compile its PTX.
  int64_t max_pool_bytes = 0;  // For each device. 0 is a share of its memory.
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

// All methods are thread-safe. Only Start blocks for longer than a short call takes.
class Engine {
 public:
  struct Choice {
    Worker* worker = nullptr;
    Route route;
  };

  // Fails when a device has no kernel that passes its check.
  static absl::StatusOr<std::unique_ptr<Engine>> Start(std::vector<Backend> backends,
                                                       const EngineOptions& options,
                                                       telemetry::Metrics& metrics);
  Engine(const EngineOptions& options, telemetry::Metrics& metrics);
  ~Engine();

  // Parallel to the store's sites.
  const std::vector<std::unique_ptr<Worker>>& workers() const { return workers_; }
  // Errors call the name `field`.
  absl::StatusOr<Worker*> FindWorker(const char* field, const std::string& name) const;
  Admission& admission() { return admission_; }
  store::Store& store() { return store_; }
  SignalWatcher& signals() { return signals_; }
  // Where a call goes on after it has waited for its turn. Its tasks must not block.
  TaskQueue& resumer() { return resumer_; }

  absl::StatusOr<Choice> Choose(const Problem& problem, const Placement& placement) const;

  // These three either refuse the call, or return OK and call `done`, perhaps before they return.
  // The call waits for `signal` unless that is null.
  absl::Status Attend(const Placement& placement, AttendCall call, const Signal* signal);
  // `preset` names a topology, or is empty.
  absl::Status Explain(Problem problem, const std::string& preset, const Placement& placement,
                       const std::stop_token& stop,
                       std::function<void(absl::StatusOr<Explanation>)> done);

  // An empty `device` is the first. The problem's sequences are all of one cover.
  absl::Status Tune(Problem problem, const std::string& device, const std::stop_token& stop,
                    std::function<void(absl::StatusOr<TuneResult>)> done);

  // Call after a stop request, to end the stopped calls that are waiting for a device.
  void FlushStopped();

 private:
  // Leaves in `problem` what the explained kernel would run.
  absl::StatusOr<Explanation> Target(Problem& problem, const std::string& preset,
                                     const Placement& placement) const;
  telemetry::StateRecord DescribeState();

  telemetry::Metrics& metrics_;
  const int64_t host_memory_;
  Admission admission_;
  store::Store store_;
  std::vector<std::unique_ptr<Worker>> workers_;
  SignalWatcher signals_;
  TaskQueue resumer_{1};
  TaskQueue explainer_{1};
};

}  // namespace attnd::engine
