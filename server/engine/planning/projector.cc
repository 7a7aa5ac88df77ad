#include "server/engine/planning/projector.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace attnd::engine {
namespace {

constexpr size_t kMostProjectionPlans = 64;
// 128 KiB. The kernel of a larger plan takes far longer than planning it again.
constexpr int64_t kMostKeptTiles = 1 << 13;

}  // namespace

Schedule ScheduleOf(std::string_view kernel, const scheduler::ProjectionLayout& layout) {
  return {kernel, layout.stationary, layout.shape, layout.block()};
}

absl::StatusOr<std::shared_ptr<const PlannedProjection>> PlannedProjection::Make(
    const Projection& projection, const ProjectionPlacement& placement,
    const CheckedProjectionKernel& kernel, const Topology& topology,
    std::optional<Stationary> order) {
  auto planned =
      std::make_shared<const PlannedProjection>(projection, placement, kernel, topology, order);
  if (planned->layout.tiles() <= scheduler::kMaxItems) return planned;
  return Exhausted("the projection makes ", planned->layout.tiles(),
                   " tiles, but a plan holds at most ", scheduler::kMaxItems,
                   ": send fewer tokens");
}

PlannedProjection::PlannedProjection(const Projection& projection, ProjectionPlacement placement,
                                     const CheckedProjectionKernel& kernel,
                                     const Topology& topology, std::optional<Stationary> order)
    : projection(projection),
      placement(std::move(placement)),
      kernel(kernel),
      layout(scheduler::LayOutProjection(projection, topology, kernel.kernel->ShapesFor(projection),
                                         order)),
      traffic(scheduler::CompareSchemes(projection, topology, layout.shape)) {}

BoundProjection PlannedProjection::With(const Weight* weight) const {
  const std::lock_guard lock(mutex_);
  if (!plan_) plan_ = scheduler::ListTiles(layout);
  return {projection, kernel.kernel, &*plan_, weight};
}

Projector::Projector(const DeviceInfo& device, std::vector<CheckedProjectionKernel> kernels,
                     telemetry::Metrics& metrics)
    : device_(device),
      kernels_(std::move(kernels)),
      metrics_(metrics.DeclareProjections(device.name)) {}

absl::StatusOr<std::shared_ptr<const PlannedProjection>> Projector::Choose(
    const Projection& projection, const ProjectionPlacement& placement) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(recent_, [&](const auto& planned) {
    return planned->projection == projection && planned->placement == placement;
  });
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
    return recent_.front();
  }
  ATTND_ASSIGN(auto planned, Plan(projection, placement));
  if (planned->layout.tiles() <= kMostKeptTiles) recent_.push_front(planned);
  if (recent_.size() > kMostProjectionPlans) recent_.pop_back();
  return planned;
}

absl::StatusOr<std::shared_ptr<const PlannedProjection>> Projector::Plan(
    const Projection& projection, const ProjectionPlacement& placement) const {
  // A class depends on the other tokens, and with batch_invariant a token's bits must not.
  const bool tunable = placement.kernel.empty() && !projection.batch_invariant;
  if (const auto tuned = tuned_.find(ClassOf(projection)); tunable && tuned != tuned_.end()) {
    const Setting& setting = tuned->second;
    const CheckedProjectionKernel& kernel = *FindKernel(kernels_, setting.kernel);
    if (Fits(kernel, projection)) {
      return PlannedProjection::Make(projection, placement, kernel, device_.topology,
                                     placement.order ? placement.order : setting.stationary);
    }
  }
  ATTND_ASSIGN(const CheckedProjectionKernel* const kernel, KernelFor(projection, placement));
  return PlannedProjection::Make(projection, placement, *kernel, device_.topology, placement.order);
}

absl::StatusOr<const CheckedProjectionKernel*> Projector::KernelFor(
    const Projection& projection, const ProjectionPlacement& placement) const {
  std::vector<std::string> known;
  for (const CheckedProjectionKernel& checked : kernels_) {
    const bool named = checked.name == placement.kernel;
    if ((named || placement.kernel.empty()) && Fits(checked, projection)) return &checked;
    if (named) return Unfit(placement.field, placement.kernel, checked.check);
    known.push_back(checked.name);
  }
  return placement.kernel.empty() ? OnlyDisabledKernels()
                                  : Unknown(placement.field, placement.kernel, known);
}

Schedule Projector::Count(const PlannedProjection& planned) const {
  const Stationary order = planned.layout.stationary;
  planned.kernel.flops->Increment(planned.projection.flops());
  metrics_.tokens.Increment(planned.projection.tokens);
  (order == Stationary::kInput ? metrics_.input_stationary_products
                               : metrics_.weight_stationary_products)
      .Increment();
  metrics_.planned_bytes.Increment(planned.traffic.Of(order).total());
  metrics_.no_reuse_bytes.Increment(planned.traffic.no_reuse.total());
  metrics_.input_stationary_bytes.Increment(planned.traffic.input_stationary.total());
  metrics_.weight_stationary_bytes.Increment(planned.traffic.weight_stationary.total());
  metrics_.adaptive_bytes.Increment(planned.traffic.adaptive.total());
  return ScheduleOf(planned.kernel.name, planned.layout);
}

}  // namespace attnd::engine
