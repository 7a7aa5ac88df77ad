// Starts the devices, and owns what their calls share: the store, the admission queue and the
// router.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/base/buffer_pool.h"
#include "server/base/task_queue.h"
#include "server/engine/devices/fault.h"
#include "server/engine/devices/memory_plan.h"
#include "server/engine/devices/router.h"
#include "server/engine/queue/requester.h"
#include "server/engine/queue/signal_watcher.h"
#include "server/engine/tuning/explainer.h"
#include "server/store/store.h"

namespace attnd::engine {

struct EngineOptions {
  MemoryOptions memory;
  int64_t scratch_bytes = 0;  // What the back ends were allowed.
  Seconds check_limit{60};    // For one kernel. A first launch may have to compile its PTX.
  Seconds hang_limit{60};     // For a call on a device, beside what its size allows. 0 is none.
  std::chrono::milliseconds buffer_idle_limit{10'000};
  store::HandleLimits handles;
  Checkers checkers;
};

// All methods are thread-safe. Only Start blocks for longer than a short call takes.
class Engine {
 public:
  // Fails when a device has no kernel that passes its check, or has failed during them.
  static absl::StatusOr<std::unique_ptr<Engine>> Start(std::vector<Backend> backends,
                                                       const EngineOptions& options,
                                                       telemetry::Metrics& metrics);
  Engine(const HostMemory& host, const EngineOptions& options, telemetry::Metrics& metrics);
  ~Engine();

  const Router& router() const { return router_; }
  // Whether a device computes on tensors where they lie on the host. A GPU only copies them.
  bool has_cpu() const { return has_cpu_; }
  // Parallel to the store's devices.
  const std::vector<std::unique_ptr<Worker>>& workers() const { return router_.workers(); }
  Explainer& explainer() { return explainer_; }
  // Once a device has failed or hung, no call on any device succeeds, and some may never end.
  const Fault& fault() const { return *fault_; }
  const MemoryPlan& memory() const { return memory_; }
  Admission& admission() { return admission_; }
  store::Store& store() { return store_; }
  BufferPool& buffers() { return buffers_; }
  SignalWatcher& signals() { return signals_; }
  // Where a call goes on after it has waited for its turn. Its tasks must not block.
  TaskQueue& resumer() { return resumer_; }

  // The call waits for `signal` unless that is null. It may end before this returns.
  void Submit(Worker& worker, DeviceCall call, const Signal* signal);

  // Call after a stop request, to end the stopped calls that are waiting for a device.
  void FlushStopped();

 private:
  telemetry::Metrics& metrics_;
  const MemoryPlan memory_;
  const std::shared_ptr<Fault> fault_ = std::make_shared<Fault>();
  bool has_cpu_ = false;
  Admission admission_;
  store::Store store_;
  BufferPool buffers_;
  Router router_;
  SignalWatcher signals_;
  TaskQueue resumer_{1};
  Explainer explainer_{router_};
};

}  // namespace attnd::engine
