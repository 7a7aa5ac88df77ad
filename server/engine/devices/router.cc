#include "server/engine/devices/router.h"

#include <algorithm>
#include <optional>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

namespace attnd::engine {
namespace {

using scheduler::Phase;

// Load decides only among devices of one model, since another model would give other bits, and a
// busy GPU is still faster than an idle CPU.
bool Better(const Worker& worker, const Worker* best) {
  return best == nullptr ||
         (worker.device().model == best->device().model && worker.load() < best->load());
}

const CheckedKernel* FastestFit(const Worker& worker, const Problem& problem, Phase phase,
                                const std::string& name) {
  for (const CheckedKernel& checked : worker.kernels()) {
    const bool wanted = name.empty() ? Suits(checked, phase) : checked.name == name;
    if (wanted && Fits(checked, problem)) return &checked;
  }
  return nullptr;
}

// With batch_invariant, a sequence's kernel depends on its own queries only, so it is the same in
// any batch.
std::optional<Route> RouteOn(const Worker& worker, const Problem& problem,
                             const Placement& placement) {
  Route route{.mapping = placement.mapping, .crossover = CrossoverAmong(worker.kernels(), problem)};
  // A call that names its kernel may be batched with others, and each must keep its own.
  if (!placement.kernel.empty()) route.crossover.mixes = false;
  for (size_t pass = 0; pass < kPasses; ++pass) {
    const Phase phase = route.PhaseOf(pass);
    const auto in_phase = [&](const Sequence& each) { return phase.Has(each); };
    const bool needed =
        problem.query_rows() == 0 ? pass == 0 : std::ranges::any_of(problem.sequences, in_phase);
    if (!needed) continue;
    if (const Setting* tuned =
            placement.kernel.empty() ? worker.TunedFor(problem, phase) : nullptr) {
      route.kernels[pass] = FastestFit(worker, problem, phase, tuned->kernel);
      if (route.kernels[pass] != nullptr) {
        route.tuned[pass] = tuned;
        route.crossover.mixes = false;  // The setting was timed on its own phase.
        continue;
      }
    }
    route.kernels[pass] = FastestFit(worker, problem, phase, placement.kernel);
    if (route.kernels[pass] == nullptr) return std::nullopt;
  }
  return route;
}

// Says why none of `workers` has a kernel for a call that asked for `name`, which may be empty.
absl::Status NoKernel(std::span<const std::unique_ptr<Worker>> workers, const std::string& name) {
  if (name.empty()) return OnlyDisabledKernels();
  std::vector<std::string> known;
  for (const auto& worker : workers) {
    for (const CheckedKernel& kernel : worker->kernels()) {
      if (kernel.name == name) return Unfit("placement.kernel", name, kernel.check);
      if (std::ranges::count(known, kernel.name) == 0) known.push_back(kernel.name);
    }
  }
  return Unknown("placement.kernel", name, known);
}

}  // namespace

absl::StatusOr<Worker*> Router::FindWorker(const char* field, const std::string& name) const {
  for (const auto& worker : workers_) {
    if (worker->device().name == name) return worker.get();
  }
  std::vector<std::string> names(workers_.size());
  std::ranges::transform(workers_, names.begin(), [](auto& each) { return each->device().name; });
  return Unknown(field, name, names);
}

absl::StatusOr<std::span<const std::unique_ptr<Worker>>> Router::Named(
    const char* field, const std::string& name) const {
  if (name.empty()) return std::span(workers_);
  ATTND_ASSIGN(Worker* const worker, FindWorker(field, name));
  return std::span(std::ranges::find(workers_, worker, &std::unique_ptr<Worker>::get), 1);
}

absl::StatusOr<Choice> Router::Choose(const Problem& problem, const Placement& placement) const {
  ATTND_ASSIGN(const auto named, Named("placement.device", placement.device));
  Choice best;
  for (const auto& worker : named) {
    const std::optional<Route> route = RouteOn(*worker, problem, placement);
    if (route && Better(*worker, best.worker)) best = {worker.get(), *route};
  }
  if (best.worker == nullptr) return NoKernel(named, placement.kernel);
  return best;
}

absl::StatusOr<ProjectionChoice> Router::Choose(const Projection& projection,
                                                const std::string& device,
                                                const ProjectionPlacement& placement) const {
  ATTND_ASSIGN(const auto named, Named("options.device", device));
  ProjectionChoice best;
  absl::Status refusal;
  for (const auto& worker : named) {
    if (!Better(*worker, best.worker)) continue;
    auto planned = worker->projector().Choose(projection, placement);
    if (planned.ok()) {
      best = {worker.get(), *std::move(planned)};
    } else if (refusal.ok() ||
               FindKernel(worker->projector().kernels(), placement.kernel) != nullptr) {
      refusal = planned.status();
    }
  }
  if (best.worker == nullptr) return refusal;
  return best;
}

}  // namespace attnd::engine
