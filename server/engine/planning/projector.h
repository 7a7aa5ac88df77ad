// Chooses a device's kernel and plan for each projection, and counts the projections that have run.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/api/backend.h"
#include "server/engine/planning/checked_kernel.h"
#include "server/engine/planning/tuned_setting.h"
#include "server/scheduler/models/projection_traffic.h"
#include "server/telemetry/metrics.h"

namespace attnd::engine {

inline int64_t InputBytes(const Projection& p) {
  return int64_t{p.tokens} * p.inputs * SizeOf(p.dtype);
}
inline int64_t WeightBytes(const Projection& p) {
  return int64_t{p.outputs} * p.inputs * SizeOf(p.dtype);
}
inline int64_t OutputBytes(const Projection& p) {
  return int64_t{p.tokens} * p.outputs * SizeOf(p.dtype);
}

// What the caller leaves empty is the engine's to choose.
struct ProjectionPlacement {
  std::string kernel;
  std::optional<Stationary> order;
  const char* field = "options.kernel";  // What errors call `kernel`.

  bool operator==(const ProjectionPlacement& other) const {
    return kernel == other.kernel && order == other.order;
  }
};

// How one projection runs.
struct Schedule {
  std::string_view kernel;
  Stationary stationary = Stationary::kInput;
  TileShape shape;
  int32_t block = 0;
};

Schedule ScheduleOf(std::string_view kernel, const scheduler::ProjectionLayout& layout);

// A projection's kernel and layout. Making one takes no time to speak of, as its tiles are listed
// only when it first runs. Thread-safe.
class PlannedProjection {
 public:
  // RESOURCE_EXHAUSTED when the plan would be too large.
  static absl::StatusOr<std::shared_ptr<const PlannedProjection>> Make(
      const Projection& projection, const ProjectionPlacement& placement,
      const CheckedProjectionKernel& kernel, const Topology& topology,
      std::optional<Stationary> order);
  PlannedProjection(const Projection& projection, ProjectionPlacement placement,
                    const CheckedProjectionKernel& kernel, const Topology& topology,
                    std::optional<Stationary> order);

  // The result borrows this object's plan.
  BoundProjection With(const Weight* weight) const;

  const Projection projection;
  const ProjectionPlacement placement;
  const CheckedProjectionKernel& kernel;
  const scheduler::ProjectionLayout layout;
  const scheduler::SchemeTraffic traffic;

 private:
  mutable std::mutex mutex_;
  mutable std::optional<ProjectionPlan> plan_;
};

// For one device. All methods but Adopt are thread-safe.
class Projector {
 public:
  // `device` is borrowed.
  Projector(const DeviceInfo& device, std::vector<CheckedProjectionKernel> kernels,
            telemetry::Metrics& metrics);

  const std::vector<CheckedProjectionKernel>& kernels() const { return kernels_; }

  // Call it before Choose, with a class that names one of the kernels.
  void Adopt(const TunedClass& tuned) { tuned_[tuned.shape_class] = tuned.setting; }
  int64_t tuned_classes() const { return std::ssize(tuned_); }

  // It keeps its last answers, since every layer of a model sends the same few shapes.
  absl::StatusOr<std::shared_ptr<const PlannedProjection>> Choose(
      const Projection& projection, const ProjectionPlacement& placement);

  // Adds a projection that has run to the metrics, and returns its schedule for the report.
  Schedule Count(const PlannedProjection& planned) const;

 private:
  absl::StatusOr<std::shared_ptr<const PlannedProjection>> Plan(
      const Projection& projection, const ProjectionPlacement& placement) const;
  absl::StatusOr<const CheckedProjectionKernel*> KernelFor(
      const Projection& projection, const ProjectionPlacement& placement) const;

  const DeviceInfo& device_;
  const std::vector<CheckedProjectionKernel> kernels_;
  const telemetry::ProjectionMetrics metrics_;
  std::map<std::string, Setting> tuned_;
  std::mutex mutex_;
  std::list<std::shared_ptr<const PlannedProjection>> recent_;  // The most recently used first.
};

}  // namespace attnd::engine
