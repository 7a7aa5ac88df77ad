// Exports a device's cache traffic, off the request path: from its hardware counters whenever those
// can be read, and otherwise from the cache model of each completed call.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "kernels/api/backend.h"
#include "server/base/task_queue.h"
#include "server/engine/planning/plan_cache.h"
#include "server/telemetry/metrics.h"

namespace attnd::engine {

// For one device. Thread-safe.
class TrafficMeter {
 public:
  // All three are borrowed.
  TrafficMeter(const DeviceInfo& device, HealthMonitor& runtime, telemetry::Metrics& metrics);

  // Counts one run of the plan. A plan is modelled once, on the meter's own thread.
  void Count(const std::shared_ptr<Planned>& planned);

  // Brings the hardware's series up to date, and changes the source if need be. The meter also does
  // this by itself every second. Blocks.
  void ReadCounters();

  // Why the source is the model. Empty while it is the hardware.
  std::string model_reason() const;

 private:
  void Poll(const std::stop_token& stop);
  void Adopt(const absl::Status& reading);
  std::vector<telemetry::L2Metrics> Declare(const char* source) const;
  void Model(Planned& planned);
  void Export(const std::vector<scheduler::Traffic>& domains, int64_t runs);

  const DeviceInfo& device_;
  HealthMonitor& runtime_;
  telemetry::Metrics& metrics_;
  const telemetry::L2SourceMetrics source_;
  std::mutex reading_mutex_;  // Held while the device is read. Guards the next one.
  std::vector<telemetry::L2Metrics> counted_;
  std::vector<telemetry::L2Metrics> modelled_;  // Set once, before `modelling_` is first true.
  std::atomic<bool> modelling_ = false;
  mutable std::mutex reason_mutex_;  // Guards the next one.
  std::string model_reason_;
  std::atomic<int64_t> backlog_bytes_ = 0;  // Of the plans that wait in the queue.
  TaskQueue queue_{1};
  std::jthread poller_;
};

}  // namespace attnd::engine
