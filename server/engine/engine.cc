#include "server/engine/engine.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/api/status_macros.h"
#include "server/engine/no_throw.h"
#include "server/scheduler/presets.h"

namespace attnd::engine {
namespace {

using scheduler::Mapping;

absl::Status Unknown(const char* field, const std::string& value,
                     const std::vector<std::string>& known) {
  return absl::InvalidArgumentError(
      absl::StrCat(field, " is \"", value, "\", but must be one of: ", absl::StrJoin(known, ", ")));
}

absl::Status CheckPlanSize(const Problem& problem, const Tiling& tiling) {
  const int64_t items = scheduler::CountItems(problem, tiling);
  if (items <= scheduler::kMaxItems) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the batch makes ", items,
                                                   " work items, but a plan holds at most ",
                                                   scheduler::kMaxItems, ": use a smaller batch"));
}

const Kernel* FastestFit(const Worker& worker, const Problem& problem, const std::string& name) {
  for (const auto& [kernel, check] : worker.kernels()) {
    const bool permitted =
        kernel->precision() == Precision::kExact || kernel->precision() == problem.precision;
    if (check.ok() && permitted && (name.empty() || kernel->name() == name) &&
        kernel->Supports(problem)) {
      return kernel;
    }
  }
  return nullptr;
}

// Says why none of `workers` has a kernel for a call that asked for `name`, which may be empty.
absl::Status NoKernel(const std::vector<Worker*>& workers, const std::string& name) {
  if (name.empty()) {
    return absl::UnimplementedError("only a kernel that failed its check at start takes this call");
  }
  std::vector<std::string> known;
  for (const Worker* worker : workers) {
    for (const auto& [kernel, check] : worker->kernels()) {
      if (kernel->name() == name) {
        return absl::FailedPreconditionError(
            absl::StrCat("placement.kernel is \"", name, "\", which ",
                         check.ok() ? "does not support this call's type, head size or options"
                                    : "failed its check at start"));
      }
      if (std::ranges::count(known, kernel->name()) == 0) known.push_back(kernel->name());
    }
  }
  return Unknown("placement.kernel", name, known);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Start(std::vector<Backend> backends,
                                                      const EngineOptions& options,
                                                      telemetry::Metrics& metrics) {
  auto engine = std::make_unique<Engine>(options, metrics);
  for (Backend& backend : backends) {
    auto worker = std::make_unique<Worker>(std::move(backend), options.check_limit, metrics);
    if (std::ranges::none_of(worker->kernels(), &absl::Status::ok, &CheckedKernel::check)) {
      return absl::InternalError(
          absl::StrCat("no kernel on ", worker->device().name, " passed its check"));
    }
    engine->workers_.push_back(std::move(worker));
  }
  return engine;
}

absl::StatusOr<Engine::Route> Engine::Choose(const Problem& problem,
                                             const Placement& placement) const {
  std::vector<Worker*> named;
  std::vector<std::string> names;
  for (const auto& worker : workers_) {
    names.push_back(worker->device().name);
    if (placement.device.empty() || placement.device == names.back()) named.push_back(worker.get());
  }
  if (named.empty()) return Unknown("placement.device", placement.device, names);

  Route best;
  for (Worker* worker : named) {
    const Kernel* kernel = FastestFit(*worker, problem, placement.kernel);
    if (kernel == nullptr) continue;
    // Load moves a call only among devices of one model: another would give other bits, and a busy
    // GPU is still faster than an idle CPU.
    if (best.worker == nullptr || (worker->device().model == best.worker->device().model &&
                                   worker->load() < best.worker->load())) {
      best = {worker, kernel};
    }
  }
  if (best.worker == nullptr) return NoKernel(named, placement.kernel);
  return best;
}

absl::Status Engine::Attend(const Placement& placement, AttendCall call) {
  ATTND_ASSIGN(const Route route, Choose(*call.problem, placement));
  ATTND_TRY(CheckPlanSize(*call.problem, route.kernel->TilingFor(*call.problem)));
  route.worker->Submit(*route.kernel, placement.mapping, std::move(call));
  return absl::OkStatus();
}

absl::StatusOr<Explanation> Engine::Target(const Problem& problem, const std::string& preset,
                                           const Placement& placement) const {
  if (preset.empty()) {
    ATTND_ASSIGN(const Route route, Choose(problem, placement));
    return Explanation{.device = route.worker->device().name,
                       .kernel = route.kernel->name(),
                       .topology = route.worker->device().topology,
                       .tiling = route.kernel->TilingFor(problem)};
  }
  if (!placement.device.empty() || !placement.kernel.empty()) {
    return absl::InvalidArgumentError(
        "topology is set, so placement.device and placement.kernel must be empty");
  }
  std::vector<std::string> names;
  for (const scheduler::Preset& known : scheduler::Presets()) {
    if (known.name == preset) {
      return Explanation{.device = preset, .topology = known.topology, .tiling = known.tiling};
    }
    names.push_back(known.name);
  }
  return Unknown("topology", preset, names);
}

absl::Status Engine::Explain(const Problem& problem, const std::string& preset,
                             const Placement& placement, const std::stop_token& stop,
                             std::function<void(absl::StatusOr<Explanation>)> done) {
  ATTND_ASSIGN(const Explanation target, Target(problem, preset, placement));
  ATTND_TRY(CheckPlanSize(problem, target.tiling));
  const auto explain = [&problem, target, stop]() -> absl::StatusOr<Explanation> {
    Explanation explanation = target;
    for (const Mapping mapping : scheduler::kMappings) {
      if (stop.stop_requested()) return absl::CancelledError("stopped in the cache model");
      explanation.mappings.push_back(
          scheduler::Summarize(problem, target.topology, target.tiling, mapping));
    }
    return explanation;
  };
  explainer_.Post([explain, done = std::move(done)] { done(NoThrow(explain)); }, stop);
  return absl::OkStatus();
}

void Engine::FlushStopped() {
  for (const auto& worker : workers_) worker->FlushStopped();
  explainer_.FlushStopped();
}

}  // namespace attnd::engine
