#include "server/engine/worker.h"

#include <spdlog/spdlog.h>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "kernels/api/status_macros.h"
#include "server/engine/merge.h"
#include "server/engine/no_throw.h"
#include "server/engine/self_check.h"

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
// Between pageable host memory and a GPU.
constexpr double kCopyBytesPerSecond = 1e10;

// From above, as it takes each query to see all that any query of its sequence sees.
Seconds Estimate(const DeviceInfo& device, bool is_gpu, const AttendCall& call) {
  const Problem& problem = *call.problem;
  const Visibility visibility(problem.rules);
  int64_t keys = 0;
  int64_t pairs = 0;
  for (const Sequence& sequence : problem.sequences) {
    if (sequence.queries == 0) continue;
    const int64_t seen = visibility.KeysOf(sequence, 0, sequence.queries).size();
    keys += seen;
    pairs += seen * sequence.queries;
  }
  const double flops =
      2.0 * (problem.key_dim + problem.value_dim) * problem.q_heads * static_cast<double>(pairs);
  const auto read = static_cast<double>(keys * problem.kv_heads * scheduler::BytesPerKey(problem));
  const TensorBytes bytes = BytesOf(problem, std::ssize(call.tensors.slots));
  const auto moved = static_cast<double>(bytes.q + bytes.k + bytes.v + bytes.outputs());
  const bool copied = is_gpu && call.tensors.memory == Memory::kHost;
  return Seconds(std::max(flops / device.flops_per_second, read / device.bytes_per_second) +
                 moved / (copied ? kCopyBytesPerSecond : device.bytes_per_second));
}

}  // namespace

Worker::Worker(Backend backend, Seconds check_limit, telemetry::Metrics& metrics)
    : backend_(std::make_shared<Backend>(std::move(backend))),
      metrics_(metrics.DeclareDevice(device().name)),
      plans_(device().topology),
      traffic_(device(), metrics),
      urgent_([this](std::span<Job> jobs) { Launch(jobs, true); },
              (is_gpu() ? kShortOnGpu : kShortOnCpu).decode, metrics_.queue_depth),
      long_calls_(device().lanes) {
  for (const auto& kernel : backend_->kernels) {
    const absl::Status check = CheckKernel(backend_, *kernel, check_limit);
    if (!check.ok()) {
      spdlog::error("kernel {} on {} failed its check and is disabled: {}", kernel->name(),
                    device().name, std::string(check.message()));
    }
    kernels_.push_back({kernel.get(), kernel->name(), check,
                        &metrics.DeclareKernel(device().name, kernel->name(), !check.ok())});
  }
}

void Worker::Adopt(std::span<const TunedClass> classes) {
  const int32_t workers = device().topology.workers();
  for (const TunedClass& tuned : classes) {
    if (tuned.device_model != device().model || tuned.workers != workers) continue;
    if (std::ranges::count(kernels_, tuned.setting.kernel, &CheckedKernel::name) == 0) {
      spdlog::warn(
          "--tuning names kernel {} for \"{}\", which {} does not have: it keeps the default",
          tuned.setting.kernel, tuned.shape_class, device().name);
      continue;
    }
    tuned_[tuned.shape_class] = tuned.setting;
  }
  if (tuned_.empty()) {
    spdlog::warn("--tuning has nothing for {} ({}, {} workers): it keeps the defaults",
                 device().name, device().model, workers);
  }
}

const Setting* Worker::TunedFor(const Problem& problem, scheduler::Cover cover) const {
  // A class depends on the batch, and a sequence's bits must not.
  if (tuned_.empty() || problem.batch_invariant || problem.query_rows() == 0) return nullptr;
  const auto found = tuned_.find(ClassOf(problem, cover));
  return found == tuned_.end() ? nullptr : &found->second;
}

void Worker::Submit(const Route& route, AttendCall call, Thread thread) {
  const Seconds estimate = Estimate(device(), is_gpu(), call);
  const bool decodes = route.kernels.back() == nullptr && call.problem->query_rows() > 0;
  const ShortCall& limits = is_gpu() ? kShortOnGpu : kShortOnCpu;
  Job job{std::move(call), route, estimate, Clock::now(), Report()};
  if (estimate <= (decodes ? limits.decode : limits.any)) {
    return urgent_.Submit(std::move(job), estimate <= kLongestInPlace ? thread : Thread::kOther);
  }
  metrics_.queue_depth.Increment();
  std::stop_token stop = job.call.stop;
  long_calls_.Post(
      [this, job = std::move(job)]() mutable {
        metrics_.queue_depth.Decrement();
        Launch({&job, 1}, false);
        job.call.done(job.result);
      },
      std::move(stop));
}

void Worker::FlushStopped() {
  urgent_.FlushStopped();
  long_calls_.FlushStopped();
  mover_.FlushStopped();
}

// A shared launch is short, so it runs to its end whoever cancels. If it fails, each call runs
// alone and gets its own answer.
void Worker::Launch(std::span<Job> jobs, bool urgent) {
  if (jobs.size() > 1) {
    const Clock::time_point start = Clock::now();
    if (const auto shared = NoThrow([&] { return RunTogether(jobs); }); shared.ok()) {
      for (Job& job : jobs) Conclude(job, shared, start);
      return;
    }
  }
  for (Job& job : jobs) {
    const AttendCall& call = job.call;
    const Clock::time_point start = Clock::now();
    Conclude(job, NoThrow([&] {
               return Run(*call.problem, call.tensors, job.route, {call.stop, urgent});
             }),
             start);
    if (job.result.ok()) metrics_.batch_calls.Observe(1);
  }
}

absl::StatusOr<Report> Worker::RunTogether(std::span<const Job> jobs) {
  const MergedCall merged(jobs);
  ATTND_TRY(CheckPlanSizes(merged.problem(), merged.route()));
  ATTND_ASSIGN(Report report,
               Run(merged.problem(), merged.tensors(), merged.route(), {.urgent = true}));
  merged.Scatter();
  report.calls = std::ssize(jobs);
  metrics_.batch_calls.Observe(static_cast<double>(jobs.size()));
  return report;
}

absl::StatusOr<Report> Worker::Run(const Problem& problem, const Tensors& tensors,
                                   const Route& route, const RunControl& control) {
  if (control.stop.stop_requested()) return absl::CancelledError("stopped in the queue");
  Report report{.device = device().name};
  const Clock::time_point start = Clock::now();
  std::array<std::shared_ptr<Planned>, kCovers.size()> plans;
  absl::InlinedVector<Pass, kCovers.size()> passes;
  for (size_t pass = 0; pass < kCovers.size(); ++pass) {
    const CheckedKernel* chosen = route.kernels[pass];
    if (chosen == nullptr || (problem.paged() && problem.sequences.empty())) continue;
    const Kernel& kernel = *chosen->kernel;
    plans[pass] =
        plans_.Get(problem, route.TilingFor(problem, pass), route.MappingOf(pass), kCovers[pass]);
    if (plans[pass]->plan.size() > 0) passes.push_back({&kernel, &plans[pass]->plan});
    if (report.kernel != chosen->name) {
      absl::StrAppend(&report.kernel, report.kernel.empty() ? "" : "+", chosen->name);
    }
    if (kernel.precision() != Precision::kExact) report.precision = kernel.precision();
  }
  report.plan = Clock::now() - start;
  if (!passes.empty() || !tensors.slots.empty()) {
    ATTND_ASSIGN(const KernelTimes times,
                 runtime()->Run(problem, tensors, {passes.data(), passes.size()}, control));
    report.queue = times.wait;
    report.copy = times.copy;
    report.compute = times.kernel;
  }

  metrics_.batch_sequences.Observe(static_cast<double>(problem.sequences.size()));
  metrics_.query_tokens.Increment(static_cast<double>(problem.query_rows()));
  metrics_.key_tokens.Increment(static_cast<double>(problem.key_rows()));
  for (size_t pass = 0; pass < kCovers.size(); ++pass) {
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
