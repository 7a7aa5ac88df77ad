#include "server/engine/engine.h"

#include <algorithm>

#include <spdlog/spdlog.h>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/base/no_throw.h"
#include "server/engine/devices/host_memory.h"
#include "server/engine/devices/watched_device.h"
#include "server/engine/queue/estimate.h"
#include "server/scheduler/models/presets.h"

namespace attnd::engine {
namespace {

using scheduler::Mapping;
using scheduler::Phase;

absl::StatusOr<const scheduler::Preset*> FindPreset(const std::string& name) {
  std::vector<std::string> names;
  for (const scheduler::Preset& known : scheduler::Presets()) {
    if (known.name == name) return &known;
    names.push_back(known.name);
  }
  return Unknown("topology", name, names);
}

// Load moves a call only among devices of one model: another would give other bits, and a busy GPU
// is still faster than an idle CPU.
bool Better(const Worker& worker, const Worker* best) {
  return best == nullptr ||
         (worker.device().model == best->device().model && worker.load() < best->load());
}

void PostTuning(Worker& worker, std::function<absl::StatusOr<TuneResult>(const RunControl&)> tune,
                Seconds estimate, IdentityKey identity, const std::stop_token& stop,
                Engine::TuneDone done) {
  auto task = [tune = std::move(tune), stop, done = std::move(done)](Turn* turn) {
    if (stop.stop_requested()) return done(absl::CancelledError("stopped in the queue"));
    done(NoThrow([&] { return tune({.stop = stop, .turn = turn}); }));
  };
  worker.long_calls().Post(identity, estimate, stop, std::move(task));
}

bool Fits(const CheckedKernel& checked, const Problem& problem) {
  const Precision precision = checked.kernel->precision();
  return checked.check.ok() && (precision == Precision::kExact || precision == problem.precision) &&
         checked.kernel->Supports(problem);
}

bool Suits(const CheckedKernel& checked, Phase phase) {
  return phase == Phase::kDecode || !checked.kernel->for_decode();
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
  Route route{.mapping = placement.mapping};
  for (size_t pass = 0; pass < kPhases.size(); ++pass) {
    const auto in_phase = [&](const Sequence& each) {
      return scheduler::InPhase(kPhases[pass], each);
    };
    const bool needed =
        problem.query_rows() == 0 ? pass == 0 : std::ranges::any_of(problem.sequences, in_phase);
    if (!needed) continue;
    if (const Setting* tuned =
            placement.kernel.empty() ? worker.TunedFor(problem, kPhases[pass]) : nullptr) {
      route.kernels[pass] = FastestFit(worker, problem, kPhases[pass], tuned->kernel);
      if (route.kernels[pass] != nullptr) {
        route.tuned[pass] = tuned;
        continue;
      }
    }
    route.kernels[pass] = FastestFit(worker, problem, kPhases[pass], placement.kernel);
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

Engine::Engine(const HostMemory& host, const EngineOptions& options, telemetry::Metrics& metrics)
    : metrics_(metrics),
      memory_(PlanMemory(host, options.memory)),
      admission_(memory_.queue_bytes, metrics.QueueBytes()),
      store_(host.limit, memory_.state_bytes, options.handles) {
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
    if (!backend.device.is_gpu()) host.scratch += options.scratch_bytes;
    if (backend.device.uses_host_memory()) ++host.devices;
    host.integrated_gpu |= backend.device.integrated;
  }
  auto engine = std::make_unique<Engine>(host, options, metrics);
  for (Backend& backend : backends) {
    const auto watched =
        std::make_shared<WatchedDevice>(backend, options.hang_limit, engine->fault_);
    backend.runtime = watched;
    auto worker = std::make_unique<Worker>(std::move(backend), options.check_limit, metrics);
    ATTND_TRY(engine->fault().cause());
    watched->StartWatchdog();
    const DeviceInfo& device = worker->device();
    if (std::ranges::none_of(worker->kernels(), &absl::Status::ok, &CheckedKernel::check)) {
      return absl::InternalError(absl::StrCat("no kernel on ", device.name, " passed its check"));
    }
    // The rest of a GPU is for the tensors of calls.
    const int64_t share = device.uses_host_memory() ? host.limit / 2 : device.memory_bytes / 10 * 9;
    const auto limit = [share](int64_t option) { return option > 0 ? option : share; };
    engine->store_.AddDevice(
        device, worker->runtime(),
        {limit(options.memory.pool_bytes), limit(options.memory.weight_bytes),
         std::max(share, options.memory.pool_bytes + options.memory.weight_bytes)});
    engine->workers_.push_back(std::move(worker));
  }
  metrics.WatchState([self = engine.get()] {
    for (const auto& worker : self->workers_) worker->traffic().ReadCounters();
    return self->DescribeState();
  });
  return engine;
}

absl::StatusOr<Worker*> Engine::FindWorker(const char* field, const std::string& name) const {
  for (const auto& worker : workers_) {
    if (worker->device().name == name) return worker.get();
  }
  std::vector<std::string> names(workers_.size());
  std::ranges::transform(workers_, names.begin(), [](auto& each) { return each->device().name; });
  return Unknown(field, name, names);
}

absl::StatusOr<std::span<const std::unique_ptr<Worker>>> Engine::Named(
    const char* field, const std::string& name) const {
  if (name.empty()) return std::span(workers_);
  ATTND_ASSIGN(Worker* const worker, FindWorker(field, name));
  return std::span(std::ranges::find(workers_, worker, &std::unique_ptr<Worker>::get), 1);
}

absl::StatusOr<Engine::Choice> Engine::Choose(const Problem& problem,
                                              const Placement& placement) const {
  ATTND_ASSIGN(const auto named, Named("placement.device", placement.device));
  Choice best;
  for (const auto& worker : named) {
    const std::optional<Route> route = RouteOn(*worker, problem, placement);
    if (route && Better(*worker, best.worker)) best = {worker.get(), *route};
  }
  if (best.worker == nullptr) return NoKernel(named, placement.kernel);
  return best;
}

absl::StatusOr<Engine::ProjectionChoice> Engine::Choose(
    const Projection& projection, const std::string& device,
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

void Engine::Submit(const Choice& choice, DeviceCall call, const Signal* signal) {
  if (signal == nullptr) return choice.worker->Submit(choice.route, std::move(call), Thread::kAny);
  signals_.After(
      *signal, call.stop, Thread::kAny, [choice, call](const absl::Status& status, Thread thread) {
        status.ok() ? choice.worker->Submit(choice.route, call, thread) : call.done(status);
      });
}

absl::Status Engine::Attend(const Placement& placement, DeviceCall call, const Signal* signal,
                            const Requester& requester) {
  ATTND_ASSIGN(const Choice choice, Choose(*call.problem, placement));
  ATTND_ASSIGN(const int64_t items, CheckPlanSizes(*call.problem, choice.route));
  ATTND_TRY(AdmitPlans(items, requester));
  call.identity = requester.identity;
  Submit(choice, std::move(call), signal);
  return absl::OkStatus();
}

absl::StatusOr<Explanation> Engine::Target(Problem& problem, const std::string& preset,
                                           const Placement& placement) const {
  if (preset.empty()) {
    ATTND_ASSIGN(const Choice choice, Choose(problem, placement));
    // Of a mixed batch's two passes, the mapping matters to the prefill.
    const size_t pass = choice.route.kernels.back() == nullptr ? 0 : kPhases.size() - 1;
    const CheckedKernel& kernel = *choice.route.kernels[pass];
    Explanation target{.device = choice.worker->device().name,
                       .kernel = kernel.name,
                       .topology = choice.worker->device().topology,
                       .tiling = choice.route.TilingFor(problem, pass)};
    problem = OnlyPhase(std::move(problem), kPhases[pass]);
    return target;
  }
  if (!placement.device.empty() || !placement.kernel.empty()) {
    return Invalid("topology is set, so placement.device and placement.kernel must be empty");
  }
  ATTND_ASSIGN(const scheduler::Preset* const known, FindPreset(preset));
  return Explanation{.device = preset, .topology = known->topology, .tiling = known->tiling};
}

absl::Status Engine::Explain(Problem problem, const std::string& preset, const Placement& placement,
                             const Requester& requester, const std::stop_token& stop,
                             std::function<void(absl::StatusOr<Explanation>)> done) {
  ATTND_ASSIGN(const Explanation target, Target(problem, preset, placement));
  ATTND_ASSIGN(const int64_t items, CheckPlanSize(problem, target.tiling, Phase::kAll));
  ATTND_TRY(AdmitPlans(items, requester));
  const Seconds estimate = EstimateExplaining(problem, target.tiling, items);
  auto explain = [problem = std::move(problem), target,
                  stop](Turn* turn) -> absl::StatusOr<Explanation> {
    Explanation explanation = target;
    for (const Mapping mapping : scheduler::kMappings) {
      if (stop.stop_requested() || !turn->Take(stop)) {
        return absl::CancelledError("stopped in the cache model");
      }
      explanation.mappings.push_back(
          scheduler::Summarize(problem, target.topology, target.tiling, mapping));
    }
    return explanation;
  };
  explainer_.Post(requester.identity, estimate, stop,
                  [explain = std::move(explain), done = std::move(done)](Turn* turn) {
                    done(NoThrow([&] { return explain(turn); }));
                  });
  return absl::OkStatus();
}

absl::Status Engine::Tune(Problem problem, const std::string& device, const Requester& requester,
                          const std::stop_token& stop, TuneDone done) {
  const Phase phase =
      problem.sequences.front().queries <= kMaxDecodeQueries ? Phase::kDecode : Phase::kPrefill;
  for (const Sequence& sequence : problem.sequences) {
    if (scheduler::InPhase(phase, sequence) && sequence.mask_keys == 0) continue;
    return Invalid("batch.sequences[", &sequence - problem.sequences.data(), "] has ",
                   sequence.queries,
                   " queries, but all must have 1 to 8 or all more, and none a mask");
  }
  ATTND_ASSIGN(const auto named, Named("batch.placement.device", device));
  Worker* const worker = named.front().get();
  std::vector<const CheckedKernel*> kernels;
  for (const CheckedKernel& checked : worker->kernels()) {
    if (Suits(checked, phase) && Fits(checked, problem)) kernels.push_back(&checked);
  }
  if (kernels.empty()) return OnlyDisabledKernels();
  // Each setting of a stage has a plan: one for each kernel or mapping, or a few for the tiles.
  const Tiling tiling = kernels.front()->kernel->TilingFor(problem);
  ATTND_ASSIGN(const int64_t items, CheckPlanSize(problem, tiling, phase));
  ATTND_TRY(AdmitPlans(items * std::max(std::ssize(kernels), std::ssize(scheduler::kMappings)),
                       requester));
  const Seconds estimate = EstimateTuning(worker->device(), problem);
  auto tune = [=, problem = std::move(problem)](const RunControl& control) {
    return engine::Tune(*worker->runtime(), worker->device(), kernels, problem, phase, control);
  };
  PostTuning(*worker, std::move(tune), estimate, requester.identity, stop, std::move(done));
  return absl::OkStatus();
}

absl::Status Engine::Tune(const Projection& projection, const std::string& device,
                          const Requester& requester, const std::stop_token& stop, TuneDone done) {
  ATTND_ASSIGN(const auto named, Named("projection.options.device", device));
  Worker* const worker = named.front().get();
  std::vector<const CheckedProjectionKernel*> kernels;
  for (const CheckedProjectionKernel& checked : worker->projector().kernels()) {
    if (Fits(checked, projection)) kernels.push_back(&checked);
  }
  if (kernels.empty()) return OnlyDisabledKernels();
  auto tune = [=](const RunControl& control) {
    return engine::Tune(*worker->runtime(), worker->device(), kernels, projection, control);
  };
  PostTuning(*worker, std::move(tune), EstimateTuning(worker->device(), projection),
             requester.identity, stop, std::move(done));
  return absl::OkStatus();
}

void Engine::FlushStopped() {
  for (const auto& worker : workers_) worker->FlushStopped();
  explainer_.FlushStopped();
}

telemetry::StateRecord Engine::DescribeState() {
  store::StoreStats stats = store_.Stats();
  telemetry::StateRecord state{.leases = stats.leases, .regions = stats.regions};
  for (const store::DeviceQuota& target : store_.device_quotas()) {
    telemetry::DeviceRecord record{.device = target.info.name,
                                   .pool_bytes = target.pool_bytes.used(),
                                   .pool_limit_bytes = target.pool_bytes.limit(),
                                   .weights = stats.weights[target.info.name],
                                   .weight_bytes = target.weight_bytes.used(),
                                   .weight_limit_bytes = target.weight_bytes.limit()};
    for (const auto& pool : stats.pools) {
      if (pool->spec.device != target.info.name) continue;
      const store::PoolUse use = store::UseOf(*pool);
      ++record.pools;
      record.sequences += use.sequences;
      for (size_t group = 0; group < use.free_pages.size(); ++group) {
        record.pages += pool->spec.groups[group].pages;
        record.used_pages += pool->spec.groups[group].pages - use.free_pages[group];
      }
    }
    state.devices.push_back(std::move(record));
  }
  return state;
}

}  // namespace attnd::engine
