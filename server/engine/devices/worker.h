// One device: its checked kernels, and the queues of calls that wait for it.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "kernels/api/backend.h"
#include "server/base/task_queue.h"
#include "server/engine/devices/job_runner.h"
#include "server/engine/devices/self_check.h"
#include "server/engine/devices/staged_job.h"
#include "server/engine/devices/traffic_meter.h"
#include "server/engine/planning/plan_cache.h"
#include "server/engine/planning/projector.h"
#include "server/engine/queue/decode_queue.h"
#include "server/engine/queue/job.h"
#include "server/engine/queue/turn_queue.h"
#include "server/telemetry/metrics.h"

namespace attnd::engine {

// All methods are thread-safe.
class Worker {
 public:
  // Checks every kernel against the reference.
  Worker(Backend backend, const Checkers& checkers, Seconds check_limit,
         telemetry::Metrics& metrics);

  const DeviceInfo& device() const { return backend_->device; }
  const std::shared_ptr<Device>& runtime() const { return backend_->runtime; }
  bool is_gpu() const { return device().is_gpu(); }
  const std::vector<CheckedKernel>& kernels() const { return kernels_; }
  Projector& projector() { return projector_; }
  const Projector& projector() const { return projector_; }
  TrafficMeter& traffic() { return traffic_; }
  const TrafficMeter& traffic() const { return traffic_; }
  // Fused steps are served only when this is OK.
  const absl::Status& layer_check() const { return layer_check_; }
  // The same for Select.
  const absl::Status& select_check() const { return select_check_; }
  int load() const { return short_calls_.load() + long_calls_.load(); }

  // Takes the classes that were tuned on this kind of device. Call it before any other thread does.
  void Adopt(std::span<const TunedClass> classes);
  int64_t tuned_classes() const { return std::ssize(tuned_) + projector_.tuned_classes(); }
  // For the sequences that `phase` takes, or null.
  const Setting* TunedFor(const Problem& problem, scheduler::Phase phase) const;

  // The plans for AttentionWork::plans. They serve every problem that differs from this one only in
  // its scale, softcap, sinks, slopes or K/V scales, if the route's kernels tile it the same way.
  Plans Plan(const Problem& problem, const Route& route) { return plans_.Get(problem, route); }

  // A short call takes the decode queue, and passes the long ones, which take turns. Blocks only
  // with Thread::kWaiting, or with kAny for a call that is estimated at a millisecond or two.
  void Submit(DeviceCall call, Thread thread);
  // See StagedJob. Null unless the call is short and its device can stage it now.
  std::unique_ptr<StagedJob> Stage(DeviceCall call, uint32_t* flag, uint32_t value);
  void FlushStopped();

  // The thread that reads, writes and copies this device's pages.
  TaskQueue& mover() { return mover_; }
  // The threads that run long calls.
  TurnQueue& long_calls() { return long_calls_; }

 private:
  void SubmitLong(Job job);
  void LaunchLong(uint64_t serial, Turn* turn);

  std::shared_ptr<const Backend> backend_;
  std::vector<CheckedKernel> kernels_;
  Projector projector_;
  absl::Status layer_check_;
  absl::Status select_check_;
  std::map<std::string, Setting> tuned_;
  const telemetry::DeviceMetrics metrics_;
  PlanCache plans_;
  TrafficMeter traffic_;
  JobRunner runner_;
  std::mutex long_mutex_;     // Guards the next two.
  std::list<Job> long_jobs_;  // Each has a task in long_calls_.
  uint64_t last_serial_ = 0;
  // Last, so that their tasks end before the rest is destroyed.
  TurnQueue long_calls_;
  DecodeQueue short_calls_;
  TaskQueue mover_{1};
};

}  // namespace attnd::engine
