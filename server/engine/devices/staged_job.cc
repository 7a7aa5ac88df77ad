#include "server/engine/devices/staged_job.h"

#include <utility>

namespace attnd::engine {

StagedJob::~StagedJob() {
  if (running_) Finish().IgnoreError();
}

const AttentionWork* StagedJob::attention() const {
  const auto* const fused = std::get_if<FusedWork>(&job_.call.work);
  return fused != nullptr ? &fused->attention : std::get_if<AttentionWork>(&job_.call.work);
}

Operation StagedJob::Plan() {
  const AttentionWork* const work = attention();
  if (work == nullptr) {
    report_.kernel = kSelectKernel;
    return std::get<SelectOp>(job_.call.work);
  }
  passes_ = runner_.Plan(*work, report_);
  AttentionOp attends{work->problem, work->tensors, passes_.passes};
  const auto* const fused = std::get_if<FusedWork>(&job_.call.work);
  if (fused == nullptr) return attends;
  return fused->projections.Around(attends, {&fused->projections.rows, 1});
}

bool StagedJob::Stage(uint32_t* flag, uint32_t value) {
  const Operation operation = Plan();
  report_.device = runner_.backend_.device.name;
  report_.plan = Clock::now() - job_.submitted;
  staged_ = runner_.backend_.runtime->Stage(operation, flag, value);
  return staged_ != nullptr;
}

bool StagedJob::TryLaunch() {
  if (short_calls_.load() > 0 || !turns_.BeginShort(job_.call.identity)) return false;
  running_ = true;
  staged_->Launch();
  job_.submitted = Clock::now();
  return true;
}

absl::StatusOr<Report> StagedJob::Finish() {
  running_ = false;
  const absl::StatusOr<KernelTimes> times = staged_->Wait();
  if (times.ok()) {
    report_.copy = times->copy;
    report_.compute = times->kernel;
    if (const AttentionWork* const work = attention()) runner_.Count(*work, passes_);
    if (const auto* const fused = std::get_if<FusedWork>(&job_.call.work)) {
      runner_.Count(fused->projections, report_);
    }
    runner_.metrics_.batch_calls.Observe(1);
    runner_.Conclude(job_, std::move(report_), job_.submitted);
  } else {
    job_.result = times.status();
  }
  turns_.EndShort({&job_, 1}, Clock::now() - job_.submitted);
  return std::move(job_.result);
}

}  // namespace attnd::engine
