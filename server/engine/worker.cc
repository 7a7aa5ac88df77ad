#include "server/engine/worker.h"

#include <spdlog/spdlog.h>

#include "kernels/api/status_macros.h"
#include "server/engine/no_throw.h"
#include "server/engine/self_check.h"

namespace attnd::engine {

using Clock = std::chrono::steady_clock;

Worker::Worker(Backend backend, Seconds check_limit, telemetry::Metrics& metrics)
    : backend_(std::make_shared<Backend>(std::move(backend))),
      metrics_(metrics),
      queue_depth_(metrics.QueueDepth(device().name)),
      plans_(device().topology),
      traffic_(device(), metrics),
      queue_(device().lanes) {
  for (const auto& kernel : backend_->kernels) {
    const absl::Status check = CheckKernel(backend_, *kernel, check_limit);
    if (!check.ok()) {
      spdlog::error("kernel {} on {} failed its check and is disabled: {}", kernel->name(),
                    device().name, std::string(check.message()));
    }
    metrics.DeclareKernel(device().name, kernel->name(), !check.ok());
    kernels_.push_back({kernel.get(), check});
  }
}

void Worker::Submit(const Kernel& kernel, scheduler::Mapping mapping, AttendCall call) {
  queue_depth_.Increment();
  std::stop_token stop = call.stop;
  queue_.Post(
      [this, &kernel, mapping, call = std::move(call), submitted = Clock::now()] {
        queue_depth_.Decrement();
        call.done(NoThrow([&] { return Run(kernel, mapping, call, Clock::now() - submitted); }));
      },
      std::move(stop));
}

absl::StatusOr<Report> Worker::Run(const Kernel& kernel, scheduler::Mapping mapping,
                                   const AttendCall& call, Seconds queued) {
  if (call.stop.stop_requested()) return absl::CancelledError("stopped in the queue");
  const Problem& problem = *call.problem;
  const Clock::time_point start = Clock::now();
  const std::shared_ptr<Planned> planned = plans_.Get(problem, kernel.TilingFor(problem), mapping);
  const Seconds planning = Clock::now() - start;
  const Pass pass{&kernel, &planned->plan};
  ATTND_ASSIGN(const KernelTimes times,
               backend_->runtime->Run(problem, call.tensors, {&pass, 1}, {call.stop}));

  Report report{.device = device().name,
                .kernel = kernel.name(),
                .precision = kernel.precision(),
                .queue = queued + times.wait,
                .plan = planning,
                .copy = times.copy,
                .compute = times.kernel};
  metrics_.RecordStage(report.device, "queue", report.queue.count());
  metrics_.RecordStage(report.device, "plan", report.plan.count());
  metrics_.RecordStage(report.device, "copy", report.copy.count());
  metrics_.RecordStage(report.device, "kernel", report.compute.count());
  metrics_.RecordWork(report.device, report.kernel, problem.query_rows(), problem.key_rows(),
                      planned->flops);
  traffic_.Count(planned);
  return report;
}

}  // namespace attnd::engine
