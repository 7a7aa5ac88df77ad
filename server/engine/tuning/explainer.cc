#include "server/engine/tuning/explainer.h"

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/base/no_throw.h"
#include "server/scheduler/models/presets.h"

namespace attnd::engine {
namespace {

absl::StatusOr<const scheduler::Preset*> FindPreset(const std::string& name) {
  std::vector<std::string> names;
  for (const scheduler::Preset& known : scheduler::Presets()) {
    if (known.name == name) return &known;
    names.push_back(known.name);
  }
  return Unknown("topology", name, names);
}

}  // namespace

absl::StatusOr<ProjectionExplanation> ExplainProjection(const Projection& projection,
                                                        const ImaginedDevice& device,
                                                        std::optional<Stationary> order) {
  ATTND_ASSIGN(const scheduler::Preset* const preset, FindPreset(device.preset));
  Topology topology = preset->topology;
  for (CacheDomain& domain : topology.domains) {
    domain.cache_bytes = device.cache_bytes.value_or(domain.cache_bytes);
  }
  const TileShape shape{device.tile, device.tile};
  return ProjectionExplanation{
      .device = device.preset,
      .topology = topology,
      .layout = scheduler::LayOutProjection(projection, topology, {&shape, 1}, order),
      .traffic = scheduler::CompareSchemes(projection, topology, shape)};
}

absl::StatusOr<Explanation> Explainer::Target(Problem& problem, const std::string& preset,
                                              const Placement& placement) const {
  if (preset.empty()) {
    ATTND_ASSIGN(const Choice choice, router_.Choose(problem, placement));
    // Of a mixed batch's two passes, the mapping matters to the prefill.
    const size_t pass = choice.route.kernels.back() == nullptr ? 0 : kPasses - 1;
    const CheckedKernel& kernel = *choice.route.kernels[pass];
    Explanation target{.device = choice.worker->device().name,
                       .kernel = kernel.name,
                       .topology = choice.worker->device().topology,
                       .tiling = choice.route.TilingFor(problem, pass)};
    if (const auto phase = choice.route.Runs(pass)) problem = OnlyPhase(std::move(problem), *phase);
    return target;
  }
  if (!placement.device.empty() || !placement.kernel.empty()) {
    return Invalid("topology is set, so placement.device and placement.kernel must be empty");
  }
  ATTND_ASSIGN(const scheduler::Preset* const known, FindPreset(preset));
  return Explanation{.device = preset, .topology = known->topology, .tiling = known->tiling};
}

absl::Status Explainer::Explain(Problem problem, const std::string& preset,
                                const Placement& placement, const Requester& requester,
                                const std::stop_token& stop,
                                std::function<void(absl::StatusOr<Explanation>)> done) {
  ATTND_ASSIGN(const Explanation target, Target(problem, preset, placement));
  ATTND_ASSIGN(const int64_t items, CheckPlanSize(problem, target.tiling, scheduler::Phase::All()));
  ATTND_TRY(AdmitPlans(items, requester));
  const Seconds estimate = EstimateExplaining(problem, target.tiling, items);
  auto explain = [problem = std::move(problem), target,
                  stop](Turn* turn) -> absl::StatusOr<Explanation> {
    Explanation explanation = target;
    for (const scheduler::Mapping mapping : scheduler::kMappings) {
      if (stop.stop_requested() || !turn->Take(stop)) {
        return absl::CancelledError("stopped in the cache model");
      }
      explanation.mappings.push_back(
          scheduler::Summarize(problem, target.topology, target.tiling, mapping));
    }
    return explanation;
  };
  queue_.Post(requester.identity, estimate, stop,
              [explain = std::move(explain), done = std::move(done)](Turn* turn) {
                done(NoThrow([&] { return explain(turn); }));
              });
  return absl::OkStatus();
}

}  // namespace attnd::engine
