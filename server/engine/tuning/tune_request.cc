#include "server/engine/tuning/tune_request.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/base/no_throw.h"

namespace attnd::engine {
namespace {

void PostTuning(Worker& worker, std::function<absl::StatusOr<TuneResult>(const RunControl&)> tune,
                Seconds estimate, IdentityKey identity, const std::stop_token& stop,
                TuneDone done) {
  auto task = [tune = std::move(tune), stop, done = std::move(done)](Turn* turn) {
    if (stop.stop_requested()) return done(absl::CancelledError("stopped in the queue"));
    done(NoThrow([&] { return tune({.stop = stop, .turn = turn}); }));
  };
  worker.long_calls().Post(identity, estimate, stop, std::move(task));
}

}  // namespace

absl::Status StartTuning(const Router& router, Problem problem, const std::string& device,
                         const Requester& requester, const std::stop_token& stop, TuneDone done) {
  ATTND_ASSIGN(const auto named, router.Named("batch.placement.device", device));
  Worker* const worker = named.front().get();
  const int32_t crossover = CrossoverAmong(worker->kernels(), problem).queries;
  const int32_t queries = problem.sequences.front().queries;
  const scheduler::Phase phase = queries <= crossover ? scheduler::Phase::Decode(crossover)
                                                      : scheduler::Phase::Prefill(crossover);
  for (const Sequence& sequence : problem.sequences) {
    const bool alike = (sequence.queries <= kMaxDecodeQueries) == (queries <= kMaxDecodeQueries);
    if (sequence.queries > 0 && alike && sequence.mask_keys == 0) continue;
    return Invalid("batch.sequences[", &sequence - problem.sequences.data(), "] has ",
                   sequence.queries,
                   " queries, but all must have 1 to 8 or all more, and none a mask");
  }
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
    return Tune(*worker->runtime(), worker->device(), kernels, problem, phase, control);
  };
  PostTuning(*worker, std::move(tune), estimate, requester.identity, stop, std::move(done));
  return absl::OkStatus();
}

absl::Status StartTuning(const Router& router, const Projection& projection,
                         const std::string& device, const Requester& requester,
                         const std::stop_token& stop, TuneDone done) {
  ATTND_ASSIGN(const auto named, router.Named("projection.options.device", device));
  Worker* const worker = named.front().get();
  std::vector<const CheckedProjectionKernel*> kernels;
  for (const CheckedProjectionKernel& checked : worker->projector().kernels()) {
    if (Fits(checked, projection)) kernels.push_back(&checked);
  }
  if (kernels.empty()) return OnlyDisabledKernels();
  auto tune = [=](const RunControl& control) {
    return Tune(*worker->runtime(), worker->device(), kernels, projection, control);
  };
  PostTuning(*worker, std::move(tune), EstimateTuning(worker->device(), projection),
             requester.identity, stop, std::move(done));
  return absl::OkStatus();
}

}  // namespace attnd::engine
