#include "server/engine/engine.h"

#include <algorithm>

#include <spdlog/spdlog.h>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/engine/devices/host_memory.h"
#include "server/engine/devices/watched_device.h"
#include "server/engine/state_metrics.h"

namespace attnd::engine {

Engine::Engine(const HostMemory& host, const EngineOptions& options, telemetry::Metrics& metrics)
    : metrics_(metrics),
      memory_(PlanMemory(host, options.memory)),
      admission_(memory_.queue_bytes, metrics.QueueBytes()),
      store_(host.limit, memory_.state_bytes, options.handles),
      buffers_(memory_.buffer_bytes, options.buffer_idle_limit,
               [this](std::span<char> memory) { return store_.quotas().Pin(memory); }) {
  if (memory_.total_bytes <= host.limit) return;
  spdlog::warn(
      "the limits on the queue, pools and weights allow {} MiB in all, but there are only {}",
      memory_.total_bytes >> 20, host.limit >> 20);
}

Engine::~Engine() { metrics_.WatchState(nullptr); }

absl::StatusOr<std::unique_ptr<Engine>> Engine::Start(std::vector<Backend> backends,
                                                      const EngineOptions& options,
                                                      telemetry::Metrics& metrics) {
  HostMemory host{.limit = HostMemoryLimit(), .resident = ResidentBytes()};
  for (const Backend& backend : backends) {
    host.scratch += backend.device.is_gpu() ? kHostBytesOfGpu : options.scratch_bytes;
    if (backend.device.uses_host_memory()) ++host.devices;
    host.integrated_gpu |= backend.device.integrated;
  }
  auto engine = std::make_unique<Engine>(host, options, metrics);
  for (Backend& backend : backends) {
    const auto watched =
        std::make_shared<WatchedDevice>(backend, options.hang_limit, engine->fault_);
    backend.runtime = watched;
    auto worker = std::make_unique<Worker>(std::move(backend), options.checkers,
                                           options.check_limit, metrics);
    ATTND_TRY(engine->fault().cause());
    watched->StartWatchdog();
    const DeviceInfo& device = worker->device();
    if (std::ranges::none_of(worker->kernels(), &absl::Status::ok, &CheckedKernel::check)) {
      return absl::InternalError(absl::StrCat("no kernel on ", device.name, " passed its check"));
    }
    // The rest of a GPU is for the tensors of calls.
    const int64_t share = device.uses_host_memory() ? host.limit / 2 : device.memory_bytes / 10 * 9;
    const auto limit = [share](int64_t option) { return option > 0 ? option : share; };
    engine->store_.quotas().AddDevice(
        device, worker->runtime(),
        {limit(options.memory.pool_bytes), limit(options.memory.weight_bytes),
         std::max(share, options.memory.pool_bytes + options.memory.weight_bytes), share / 32});
    engine->has_cpu_ |= !device.is_gpu();
    engine->router_.Add(std::move(worker));
  }
  metrics.WatchState([self = engine.get()] {
    for (const auto& worker : self->workers()) worker->traffic().ReadCounters();
    return DescribeState(self->store_);
  });
  return engine;
}

void Engine::Submit(Worker& worker, DeviceCall call, const Signal* signal) {
  if (signal == nullptr) return worker.Submit(std::move(call), Thread::kAny);
  signals_.After(*signal, call.stop, Thread::kAny,
                 [&worker, call](const absl::Status& status, Thread thread) {
                   status.ok() ? worker.Submit(call, thread) : call.done(status);
                 });
}

void Engine::FlushStopped() {
  for (const auto& worker : workers()) worker->FlushStopped();
  explainer_.FlushStopped();
}

}  // namespace attnd::engine
