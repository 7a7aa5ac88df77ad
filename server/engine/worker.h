// One device: its checked kernels, and the queue of calls that wait for it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/api/backend.h"
#include "server/engine/plan_cache.h"
#include "server/engine/task_queue.h"
#include "server/engine/traffic_meter.h"
#include "server/telemetry/metrics.h"

namespace attnd::engine {

struct CheckedKernel {
  const Kernel* kernel;
  absl::Status check;  // The kernel serves only when this is OK.
};

// What ran, and where the time went.
struct Report {
  std::string device;
  std::string kernel;
  Precision precision = Precision::kExact;
  Seconds queue{};
  Seconds plan{};
  Seconds copy{};
  Seconds compute{};
};

// `problem` and the tensors are borrowed until `done`, which is called exactly once, on any thread.
struct AttendCall {
  const Problem* problem = nullptr;
  Tensors tensors;
  std::stop_token stop;
  std::function<void(absl::StatusOr<Report>)> done;
};

// All methods are thread-safe, and only the constructor blocks.
class Worker {
 public:
  // Checks every kernel against the reference.
  Worker(Backend backend, Seconds check_limit, telemetry::Metrics& metrics);

  const DeviceInfo& device() const { return backend_->device; }
  const std::vector<CheckedKernel>& kernels() const { return kernels_; }
  int load() const { return queue_.load(); }

  void Submit(const Kernel& kernel, scheduler::Mapping mapping, AttendCall call);
  void FlushStopped() { queue_.FlushStopped(); }

 private:
  absl::StatusOr<Report> Run(const Kernel& kernel, scheduler::Mapping mapping,
                             const AttendCall& call, Seconds queued);

  std::shared_ptr<const Backend> backend_;
  std::vector<CheckedKernel> kernels_;
  telemetry::Metrics& metrics_;
  prometheus::Gauge& queue_depth_;
  PlanCache plans_;
  TrafficMeter traffic_;
  TaskQueue queue_;  // Last, so that its tasks end before the rest is destroyed.
};

}  // namespace attnd::engine
