// Exports the cache model's traffic for completed calls, off the request path.
#pragma once

#include <memory>

#include "kernels/api/backend.h"
#include "server/base/task_queue.h"
#include "server/engine/plan_cache.h"
#include "server/telemetry/metrics.h"

namespace attnd::engine {

// For one device. Thread-safe.
class TrafficMeter {
 public:
  TrafficMeter(const DeviceInfo& device, telemetry::Metrics& metrics);

  // Counts one run of the plan. A plan is modelled once, on the meter's own thread.
  void Count(const std::shared_ptr<Planned>& planned);

 private:
  void Model(Planned& planned);
  void Export(const std::vector<scheduler::Traffic>& domains, int64_t runs);

  const DeviceInfo& device_;
  std::vector<telemetry::L2Metrics> domains_;
  TaskQueue queue_{1};
};

}  // namespace attnd::engine
