// Turns jobs into operations on a device, and records what they did.
#pragma once

#include <span>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "server/engine/devices/traffic_meter.h"
#include "server/engine/queue/job.h"
#include "server/telemetry/metrics.h"

namespace attnd::engine {

// What reports and metrics call Select, which has no kernels to choose among.
inline constexpr const char* kSelectKernel = "select";

// For one device. Thread-safe.
class JobRunner {
 public:
  // Borrows all its arguments.
  JobRunner(const Backend& backend, PlanCache& plans, Projector& projector, TrafficMeter& traffic,
            const telemetry::DeviceMetrics& metrics)
      : backend_(backend),
        plans_(plans),
        projector_(projector),
        traffic_(traffic),
        metrics_(metrics) {}

  // Runs jobs that TakeBatch has put together, and sets their results. It calls `enqueued` whenever
  // the device has taken an operation, and then waits for that. `control` has no stop token.
  void Run(std::span<Job> jobs, const RunControl& control, absl::FunctionRef<void()> enqueued);

 private:
  friend class StagedJob;

  struct Passes {
    Plans plans;
    absl::InlinedVector<Pass, kPasses> passes;
  };

  // What one attempt to run some jobs needs and gathers.
  struct Launch {
    RunControl control;
    absl::FunctionRef<void()> enqueued;
    Report report;
    Clock::time_point start = Clock::now();
  };
  template <typename Kind>
  using Batch = std::span<const Kind* const>;

  absl::StatusOr<Report> Attempt(std::span<const Job> jobs, Launch launch);
  absl::Status Run(Batch<AttentionWork> batch, Launch& launch);
  absl::Status Run(Batch<ProjectionWork> batch, Launch& launch);
  absl::Status Run(Batch<FusedWork> batch, Launch& launch);
  absl::Status Run(Batch<SelectOp> batch, Launch& launch) const;
  // It names their kernels in `report`.
  Passes Plan(const AttentionWork& work, Report& report);
  // Adds attention that has run to the metrics.
  void Count(const AttentionWork& work, const Passes& ran);
  // The same for a layer's projections, which it also lists in `report`.
  void Count(const LayerProjections& layer, Report& report) const;
  // Plans `work`, and calls run(operation).
  absl::Status Attend(const AttentionWork& work, Launch& launch,
                      absl::FunctionRef<absl::Status(const AttentionOp&)> run);
  // The same kernel and order as `planned` asked for, over that many tokens.
  absl::StatusOr<std::shared_ptr<const PlannedProjection>> Resize(
      const std::shared_ptr<const PlannedProjection>& planned, int32_t tokens);
  absl::Status Execute(const Operation& operation, Launch& launch) const;
  void Conclude(Job& job, absl::StatusOr<Report> result, Clock::time_point start) const;

  const Backend& backend_;
  PlanCache& plans_;
  Projector& projector_;
  TrafficMeter& traffic_;
  const telemetry::DeviceMetrics& metrics_;
};

}  // namespace attnd::engine
