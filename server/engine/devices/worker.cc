#include "server/engine/devices/worker.h"

#include <spdlog/spdlog.h>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/no_throw.h"
#include "server/engine/devices/self_check.h"
#include "server/engine/queue/batching.h"
#include "server/engine/queue/estimate.h"

namespace attnd::engine {
namespace {

// The longest estimates of the calls that count as short. A batch that is all decode has a client
// waiting for each token, so it passes prefills even when it is large.
struct ShortCall {
  Seconds any;
  Seconds decode;
};
constexpr ShortCall kShortOnGpu{Seconds(1e-3), Seconds(20e-3)};
constexpr ShortCall kShortOnCpu{Seconds(2e-3), Seconds(200e-3)};
// The longest that may hold up the thread that handed it in.
constexpr Seconds kLongestInPlace(2e-3);
// Products of at most this many tokens are taken to be decoding.
constexpr int32_t kMostDecodeTokens = 64;
// The longest launch that long products share, which none of them can cancel.
constexpr Seconds kLongestShared(1);
// Such a launch keeps its first call's place in the queue, so it is at most this many times as
// long.
constexpr int kMostGrowth = 4;

// Logs and counts a check that failed. Returns the kernel's count of operations.
prometheus::Counter& Declare(const std::string& device, const std::string& kernel,
                             const absl::Status& check, telemetry::Metrics& metrics) {
  if (!check.ok()) {
    spdlog::error("kernel {} on {} failed its check and is disabled: {}", kernel, device,
                  std::string(check.message()));
  }
  return metrics.DeclareKernel(device, kernel, !check.ok());
}

template <typename Kind>
std::vector<Checked<Kind>> CheckAll(const std::shared_ptr<const Backend>& backend,
                                    const std::vector<std::unique_ptr<Kind>>& kernels,
                                    Seconds limit, telemetry::Metrics& metrics) {
  const std::string& device = backend->device.name;
  std::vector<Checked<Kind>> checked;
  for (const auto& kernel : kernels) {
    const absl::Status check = CheckKernel(backend, *kernel, limit);
    checked.push_back(
        {kernel.get(), kernel->name(), check, &Declare(device, kernel->name(), check, metrics)});
  }
  return checked;
}

template <typename Kind>
std::vector<const Kind*> Passed(const std::vector<Checked<Kind>>& kernels) {
  std::vector<const Kind*> passed;
  for (const Checked<Kind>& checked : kernels) {
    if (checked.check.ok()) passed.push_back(checked.kernel);
  }
  return passed;
}

void SetTimes(const KernelTimes& times, Report& report) {
  report.queue = times.wait;
  report.copy = times.copy;
  report.compute = times.kernel;
}

}  // namespace

Worker::Worker(Backend backend, Seconds check_limit, telemetry::Metrics& metrics)
    : backend_(std::make_shared<Backend>(std::move(backend))),
      kernels_(CheckAll(backend_, backend_->kernels, check_limit, metrics)),
      projector_(device(), CheckAll(backend_, backend_->projection_kernels, check_limit, metrics),
                 metrics),
      metrics_(metrics.DeclareDevice(device().name)),
      plans_(device().topology),
      traffic_(device(), *runtime(), metrics),
      long_calls_(device().concurrent_calls),
      high_priority_([this](std::span<Job> jobs) { Launch(jobs, {.high_priority = true}); },
                     (is_gpu() ? kShortOnGpu : kShortOnCpu).decode, long_calls_,
                     metrics_.queue_depth) {
  if (projector_.kernels().empty()) return;
  layer_check_ =
      CheckFusedLayer(backend_, Passed(kernels_), Passed(projector_.kernels()), check_limit);
  Declare(device().name, "fused-layer", layer_check_, metrics);
}

void Worker::Adopt(std::span<const TunedClass> classes) {
  const int32_t workers = device().topology.workers();
  for (const TunedClass& tuned : classes) {
    if (tuned.device_model != device().model || tuned.workers != workers) continue;
    const bool projects = IsProjectionClass(tuned.shape_class);
    if (projects ? FindKernel(projector_.kernels(), tuned.setting.kernel) == nullptr
                 : FindKernel(kernels_, tuned.setting.kernel) == nullptr) {
      spdlog::warn(
          "--tuning names kernel {} for \"{}\", which {} does not have: it keeps the default",
          tuned.setting.kernel, tuned.shape_class, device().name);
    } else if (projects) {
      projector_.Adopt(tuned);
    } else {
      tuned_[tuned.shape_class] = tuned.setting;
    }
  }
  if (tuned_classes() == 0) {
    spdlog::warn("--tuning has nothing for {} ({}, {} workers): it keeps the defaults",
                 device().name, device().model, workers);
  }
}

const Setting* Worker::TunedFor(const Problem& problem, scheduler::Phase phase) const {
  // A class depends on the batch, and a sequence's bits must not.
  if (tuned_.empty() || problem.batch_invariant || problem.query_rows() == 0) return nullptr;
  const auto found = tuned_.find(ClassOf(problem, phase));
  return found == tuned_.end() ? nullptr : &found->second;
}

void Worker::Submit(const Route& route, DeviceCall call, Thread thread) {
  const auto [estimate, shareable] = Estimate(device(), call);
  const bool decodes = call.problem == nullptr
                           ? call.products->rows.front().tokens <= kMostDecodeTokens
                           : route.kernels.back() == nullptr && call.problem->query_rows() > 0;
  // Freeing a packed weight may wait for all that the device is running.
  const bool packs = call.products != nullptr && call.products->calls.front().weight == nullptr;
  const ShortCall& limits = is_gpu() ? kShortOnGpu : kShortOnCpu;
  Job job{std::move(call), route, estimate, shareable, Clock::now()};
  if (packs || estimate > (decodes ? limits.decode : limits.any)) return SubmitLong(std::move(job));
  high_priority_.Submit(std::move(job), estimate <= kLongestInPlace ? thread : Thread::kOther);
}

void Worker::SubmitLong(Job job) {
  std::stop_token stop = job.call.stop;
  const IdentityKey identity = job.call.identity;
  const Seconds estimate = job.estimate;
  std::unique_lock lock(long_mutex_);
  const uint64_t serial = job.serial = ++last_serial_;
  long_jobs_.push_back(std::move(job));
  metrics_.queue_depth.Increment();
  lock.unlock();
  long_calls_.Post(identity, estimate, std::move(stop),
                   [this, serial](Turn* turn) { LaunchLong(serial, turn); });
}

// Long calls gain from batching only where it spares them reading a weight.
void Worker::LaunchLong(uint64_t serial, Turn* turn) {
  std::unique_lock lock(long_mutex_);
  const auto own = std::ranges::find(long_jobs_, serial, &Job::serial);
  if (own == long_jobs_.end()) return;  // It has shared an earlier launch.
  const Seconds longest = own->call.problem == nullptr
                              ? std::min(kLongestShared, kMostGrowth * own->estimate)
                              : Seconds();
  std::vector<Job> jobs = TakeBatch(long_jobs_, own, longest);
  lock.unlock();
  metrics_.queue_depth.Decrement(static_cast<double>(jobs.size()));
  Launch(jobs, {.turn = turn});
  for (const Job& job : jobs) job.call.done(job.result);
}

void Worker::FlushStopped() {
  high_priority_.FlushStopped();
  long_calls_.FlushStopped();
  mover_.FlushStopped();
}

// A shared launch is short, so it runs to its end whoever cancels. If it fails, each call runs
// alone and gets its own answer.
void Worker::Launch(std::span<Job> jobs, const RunControl& control) {
  if (jobs.size() > 1) {
    const Clock::time_point start = Clock::now();
    if (const auto shared = NoThrow([&] { return RunTogether(jobs, control); }); shared.ok()) {
      for (Job& job : jobs) Conclude(job, shared, start);
      return;
    }
  }
  for (Job& job : jobs) {
    const Clock::time_point start = Clock::now();
    Conclude(job, NoThrow([&] { return RunAlone(job, control); }), start);
    if (job.result.ok()) metrics_.batch_calls.Observe(1);
  }
}

absl::StatusOr<Report> Worker::RunAlone(const Job& job, RunControl control) {
  const DeviceCall& call = job.call;
  if (call.stop.stop_requested()) return absl::CancelledError("stopped in the queue");
  control.stop = call.stop;
  if (call.problem == nullptr) return Project(*call.products, control);
  return Attend(*call.problem, call.tensors, job.route, call.products, control);
}

absl::StatusOr<Report> Worker::RunTogether(std::span<const Job> jobs, const RunControl& control) {
  const DeviceCall& first = jobs.front().call;
  std::vector<int32_t> positions;
  Products products;
  if (first.products != nullptr) {
    ATTND_ASSIGN(products, BatchProjections(jobs, projector_, positions));
  }
  Report report;
  if (first.problem == nullptr) {
    ATTND_ASSIGN(report, Project(products, control));
  } else {
    const BatchedCall batched(jobs);
    ATTND_TRY(CheckPlanSizes(batched.problem(), batched.route()).status());
    ATTND_ASSIGN(report, Attend(batched.problem(), batched.tensors(), batched.route(),
                                first.products == nullptr ? nullptr : &products, control));
    batched.Scatter();
  }
  report.calls = std::ssize(jobs);
  metrics_.batch_calls.Observe(static_cast<double>(jobs.size()));
  return report;
}

absl::StatusOr<Report> Worker::Project(const Products& product, const RunControl& control) {
  const ProductCall& call = product.calls.front();
  const CheckedProjectionKernel& chosen = call.planned->kernel;
  Report report{
      .device = device().name, .kernel = chosen.name, .precision = chosen.kernel->precision()};
  const Clock::time_point start = Clock::now();
  BoundProjection bound = call.planned->With(call.weight);
  report.plan = Clock::now() - start;
  std::unique_ptr<Weight> packed;
  Seconds packing{};
  if (call.weight == nullptr) {
    const Projection& sizes = bound.projection;
    ATTND_ASSIGN(packed, runtime()->Pack(sizes.dtype, sizes.outputs, sizes.inputs,
                                         call.inline_weight, call.inline_bias));
    bound.weight = packed.get();
    packing = Clock::now() - start - report.plan;
  }
  ATTND_ASSIGN(const KernelTimes times, runtime()->Project(bound, product.rows, control));
  SetTimes(times, report);
  report.copy += packing;
  projector_.Count(product, report);
  return report;
}

absl::StatusOr<Report> Worker::Attend(const Problem& problem, const Tensors& tensors,
                                      const Route& route, const Products* layer,
                                      const RunControl& control) {
  Report report{.device = device().name};
  const Clock::time_point start = Clock::now();
  std::array<std::shared_ptr<Planned>, kPhases.size()> plans;
  absl::InlinedVector<Pass, kPhases.size()> passes;
  for (size_t pass = 0; pass < kPhases.size(); ++pass) {
    const CheckedKernel* chosen = route.kernels[pass];
    if (chosen == nullptr || (problem.paged() && problem.sequences.empty())) continue;
    const Kernel& kernel = *chosen->kernel;
    plans[pass] =
        plans_.Get(problem, route.TilingFor(problem, pass), route.MappingOf(pass), kPhases[pass]);
    if (plans[pass]->plan.size() > 0) passes.push_back({&kernel, &plans[pass]->plan});
    if (report.kernel != chosen->name) {
      absl::StrAppend(&report.kernel, report.kernel.empty() ? "" : "+", chosen->name);
    }
    if (kernel.precision() != Precision::kExact) report.precision = kernel.precision();
  }
  if (layer != nullptr) {
    const auto bind = [](const ProductCall& call) { return call.planned->With(call.weight); };
    const FusedLayer fused{bind(layer->calls.front()), layer->heads, layer->positions,
                           bind(layer->calls.back()), layer->rows};
    report.plan = Clock::now() - start;
    ATTND_ASSIGN(const KernelTimes times,
                 runtime()->RunLayer(problem, tensors, passes, fused, control));
    SetTimes(times, report);
    projector_.Count(*layer, report);
  } else {
    report.plan = Clock::now() - start;
    if (!passes.empty() || !tensors.slots.empty()) {
      ATTND_ASSIGN(const KernelTimes times, runtime()->Run(problem, tensors, passes, control));
      SetTimes(times, report);
    }
  }

  metrics_.batch_sequences.Observe(static_cast<double>(problem.sequences.size()));
  metrics_.query_tokens.Increment(static_cast<double>(problem.query_rows()));
  metrics_.key_tokens.Increment(static_cast<double>(problem.key_rows()));
  for (size_t pass = 0; pass < kPhases.size(); ++pass) {
    if (plans[pass] == nullptr) continue;
    route.kernels[pass]->flops->Increment(plans[pass]->flops);
    traffic_.Count(plans[pass]);
  }
  return report;
}

void Worker::Conclude(Job& job, absl::StatusOr<Report> result, Clock::time_point start) const {
  job.result = std::move(result);
  if (!job.result.ok()) return;
  Report& report = *job.result;
  report.queue += start - job.submitted;
  metrics_.queue_seconds.Observe(report.queue.count());
  metrics_.plan_seconds.Observe(report.plan.count());
  metrics_.copy_seconds.Observe(report.copy.count());
  metrics_.kernel_seconds.Observe(report.compute.count());
}

}  // namespace attnd::engine
