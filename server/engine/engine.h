// Chooses a device and kernels for each call, and runs it there.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/base/task_queue.h"
#include "server/engine/devices/fault.h"
#include "server/engine/devices/memory_plan.h"
#include "server/engine/devices/worker.h"
#include "server/engine/queue/admission.h"
#include "server/engine/queue/signal_watcher.h"
#include "server/engine/tuning/tuner.h"
#include "server/scheduler/models/explain.h"
#include "server/store/store.h"

namespace attnd::engine {

struct EngineOptions {
  MemoryOptions memory;
  int64_t scratch_bytes = 0;  // What the back ends were allowed.
  Seconds check_limit{60};    // For one kernel. A first launch may have to compile its PTX.
  Seconds hang_limit{60};     // For a call on a device, beside what its size allows. 0 is none.
  store::HandleLimits handles;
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

// A device that a projection is explained for without having one.
struct ImaginedDevice {
  std::string preset;
  int32_t tile = 0;                    // Its side.
  std::optional<int64_t> cache_bytes;  // In place of the preset's.
};

struct ProjectionExplanation {
  std::string device;
  std::string_view kernel;
  Topology topology;
  scheduler::ProjectionLayout layout;
  scheduler::SchemeTraffic traffic;
};

absl::StatusOr<ProjectionExplanation> ExplainProjection(const Projection& projection,
                                                        const ImaginedDevice& device,
                                                        std::optional<Stationary> order);

// All methods are thread-safe. Only Start blocks for longer than a short call takes.
class Engine {
 public:
  using TuneDone = std::function<void(absl::StatusOr<TuneResult>)>;

  struct Choice {
    Worker* worker = nullptr;
    Route route;
  };
  struct ProjectionChoice {
    Worker* worker = nullptr;
    std::shared_ptr<const PlannedProjection> planned;
  };

  // Fails when a device has no kernel that passes its check, or has failed during them.
  static absl::StatusOr<std::unique_ptr<Engine>> Start(std::vector<Backend> backends,
                                                       const EngineOptions& options,
                                                       telemetry::Metrics& metrics);
  Engine(const HostMemory& host, const EngineOptions& options, telemetry::Metrics& metrics);
  ~Engine();

  // Parallel to the store's devices.
  const std::vector<std::unique_ptr<Worker>>& workers() const { return workers_; }
  // Errors call the name `field`.
  absl::StatusOr<Worker*> FindWorker(const char* field, const std::string& name) const;
  // Once a device has failed or hung, no call on any device succeeds, and some may never end.
  const Fault& fault() const { return *fault_; }
  const MemoryPlan& memory() const { return memory_; }
  Admission& admission() { return admission_; }
  store::Store& store() { return store_; }
  SignalWatcher& signals() { return signals_; }
  // Where a call goes on after it has waited for its turn. Its tasks must not block.
  TaskQueue& resumer() { return resumer_; }

  absl::StatusOr<Choice> Choose(const Problem& problem, const Placement& placement) const;
  // An empty `device` leaves that choice to the engine.
  absl::StatusOr<ProjectionChoice> Choose(const Projection& projection, const std::string& device,
                                          const ProjectionPlacement& placement) const;

  // The call waits for `signal` unless that is null. It may end before this returns.
  void Submit(const Choice& choice, DeviceCall call, const Signal* signal);

  // These either refuse the call, or return OK and call `done`, perhaps before they return.
  absl::Status Attend(const Placement& placement, DeviceCall call, const Signal* signal,
                      const Requester& requester);
  // `preset` names a topology, or is empty.
  absl::Status Explain(Problem problem, const std::string& preset, const Placement& placement,
                       const Requester& requester, const std::stop_token& stop,
                       std::function<void(absl::StatusOr<Explanation>)> done);

  // An empty `device` is the first. The problem's sequences are all of one cover.
  absl::Status Tune(Problem problem, const std::string& device, const Requester& requester,
                    const std::stop_token& stop, TuneDone done);
  absl::Status Tune(const Projection& projection, const std::string& device,
                    const Requester& requester, const std::stop_token& stop, TuneDone done);

  // Call after a stop request, to end the stopped calls that are waiting for a device.
  void FlushStopped();

 private:
  // The one with that name, or all if it is empty.
  absl::StatusOr<std::span<const std::unique_ptr<Worker>>> Named(const char* field,
                                                                 const std::string& name) const;
  // Leaves in `problem` what the explained kernel would run.
  absl::StatusOr<Explanation> Target(Problem& problem, const std::string& preset,
                                     const Placement& placement) const;
  telemetry::StateRecord DescribeState();

  telemetry::Metrics& metrics_;
  const MemoryPlan memory_;
  const std::shared_ptr<Fault> fault_ = std::make_shared<Fault>();
  Admission admission_;
  store::Store store_;
  std::vector<std::unique_ptr<Worker>> workers_;
  SignalWatcher signals_;
  TaskQueue resumer_{1};
  TurnQueue explainer_{1};
};

}  // namespace attnd::engine
