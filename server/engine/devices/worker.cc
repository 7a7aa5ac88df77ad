#include "server/engine/devices/worker.h"

#include <spdlog/spdlog.h>

#include "kernels/base/overloaded.h"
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
// The longest call that may run on the thread that submits it.
constexpr Seconds kLongestInPlace(2e-3);
// Projections of at most this many tokens are taken to be decoding.
constexpr int32_t kMostDecodeTokens = 64;
// The longest launch that long projections share, which none of them can cancel.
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
                                    Checkers::ForKernel<Kind> checker, Seconds limit,
                                    telemetry::Metrics& metrics) {
  const std::string& device = backend->device.name;
  std::vector<Checked<Kind>> checked;
  for (const auto& kernel : kernels) {
    const absl::Status check = checker(backend, *kernel, limit);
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

// Whichever kernel runs it.
bool Decodes(const Problem& problem) {
  const auto is_long = [](const Sequence& sequence) {
    return sequence.queries > kMaxDecodeQueries;
  };
  return problem.query_rows() > 0 && std::ranges::none_of(problem.sequences, is_long);
}

bool IsShort(const Job& job, const ShortCall& limits) {
  const auto fits = [&](bool decodes) {
    return job.estimate.whole <= (decodes ? limits.decode : limits.any);
  };
  const Overloaded is_short{
      [&](const AttentionWork& work) { return fits(Decodes(*work.problem)); },
      [&](const FusedWork& work) { return fits(Decodes(*work.attention.problem)); },
      [&](const SelectOp& work) { return fits(Decodes(*work.problem)); },
      // Freeing a weight that was packed for the call may wait for all that the device is running.
      [&](const ProjectionWork& work) {
        return !std::holds_alternative<InlineWeight>(work.weight) &&
               fits(work.rows.tokens <= kMostDecodeTokens);
      }};
  return std::visit(is_short, job.call.work);
}

}  // namespace

Worker::Worker(Backend backend, const Checkers& checkers, Seconds check_limit,
               telemetry::Metrics& metrics)
    : backend_(std::make_shared<Backend>(std::move(backend))),
      kernels_(CheckAll(backend_, backend_->kernels, checkers.attention, check_limit, metrics)),
      projector_(device(),
                 CheckAll(backend_, backend_->projection_kernels, checkers.projection, check_limit,
                          metrics),
                 metrics),
      metrics_(metrics.DeclareDevice(device().name)),
      plans_(device().topology),
      traffic_(device(), *runtime(), metrics),
      runner_(*backend_, plans_, projector_, traffic_, metrics_),
      long_calls_(device().concurrent_calls),
      short_calls_([this](std::span<Job> jobs,
                          auto enqueued) { runner_.Run(jobs, {.high_priority = true}, enqueued); },
                   {(is_gpu() ? kShortOnGpu : kShortOnCpu).decode, device().short_calls_in_flight},
                   long_calls_, metrics_.queue_depth) {
  select_check_ = checkers.select(backend_, check_limit);
  Declare(device().name, kSelectKernel, select_check_, metrics);
  if (projector_.kernels().empty()) return;
  layer_check_ =
      checkers.fused_layer(backend_, Passed(kernels_), Passed(projector_.kernels()), check_limit);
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

void Worker::Submit(DeviceCall call, Thread thread) {
  const TimeEstimate estimate = Estimate(device(), call.work);
  Job job{std::move(call), estimate, Clock::now()};
  if (!IsShort(job, is_gpu() ? kShortOnGpu : kShortOnCpu)) return SubmitLong(std::move(job));
  const bool in_place =
      thread == Thread::kWaiting || (thread == Thread::kAny && estimate.whole <= kLongestInPlace);
  short_calls_.Submit(std::move(job), in_place ? Thread::kAny : Thread::kOther);
}

std::unique_ptr<StagedJob> Worker::Stage(DeviceCall call, uint32_t* flag, uint32_t value) {
  const TimeEstimate estimate = Estimate(device(), call.work);
  Job job{std::move(call), estimate, Clock::now()};
  if (!is_gpu() || !IsShort(job, kShortOnGpu)) return nullptr;
  auto staged = std::make_unique<StagedJob>(runner_, short_calls_, long_calls_, std::move(job));
  if (!staged->Stage(flag, value)) return nullptr;
  return staged;
}

void Worker::SubmitLong(Job job) {
  std::stop_token stop = job.call.stop;
  const IdentityKey identity = job.call.identity;
  const Seconds estimate = job.estimate.whole;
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
  const Seconds longest = std::holds_alternative<ProjectionWork>(own->call.work)
                              ? std::min(kLongestShared, kMostGrowth * own->estimate.whole)
                              : Seconds();
  std::vector<Job> jobs = TakeBatch(long_jobs_, own, longest);
  lock.unlock();
  metrics_.queue_depth.Decrement(static_cast<double>(jobs.size()));
  runner_.Run(jobs, {.turn = turn}, [] {});
  for (const Job& job : jobs) job.call.done(job.result);
}

void Worker::FlushStopped() {
  short_calls_.FlushStopped();
  long_calls_.FlushStopped();
  mover_.FlushStopped();
}

}  // namespace attnd::engine
