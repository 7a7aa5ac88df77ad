#include "kernels/nvidia/counters/counters.h"

#include <algorithm>
#include <cmath>
#include <mutex>

namespace attnd::cuda {
namespace {

constexpr uint64_t kSectorBytes = 32;

// Guards every L2Counters, since CUPTI does not promise that two GPUs can be served at once.
constinit std::mutex cupti_mutex;

// A count that CUPTI could not work out is NaN.
bool IsWhole(const Sample& sample) {
  return std::isfinite(sample.asked_of_l2 + sample.read_from_dram);
}

// Copies read DRAM too, so an interval cannot have missed more than its kernels asked for.
void Add(const Sample& sample, CacheCounts& total) {
  const auto asked = static_cast<uint64_t>(sample.asked_of_l2);
  const uint64_t missed = std::min(asked, static_cast<uint64_t>(sample.read_from_dram));
  total.hit_bytes += (asked - missed) * kSectorBytes;
  total.miss_bytes += missed * kSectorBytes;
}

}  // namespace

L2Counters::L2Counters(std::string cupti_file, int device)
    : cupti_file_(std::move(cupti_file)), device_(device) {}

L2Counters::~L2Counters() {
  const std::lock_guard lock(cupti_mutex);
  sampler_.reset();
}

absl::StatusOr<CacheCounts> L2Counters::Read(Clock::time_point now) {
  const std::lock_guard lock(cupti_mutex);
  if (sampler_ != nullptr) {
    failure_ = Collect(now);
    if (!failure_.ok()) sampler_.reset();
  } else if (now >= next_start_) {
    failure_ = Start(now);
    const bool lasts = !failure_.ok() && !absl::IsUnavailable(failure_);
    next_start_ = lasts ? Clock::time_point::max() : now + kRetryInterval;
  }
  ATTND_TRY(failure_);
  return total_;
}

absl::Status L2Counters::Start(Clock::time_point now) {
  ATTND_ASSIGN(const Cupti cupti, Cupti::Load(cupti_file_));
  ATTND_ASSIGN(sampler_, PmSampler::Start(cupti, device_));
  last_sample_ = now;
  return absl::OkStatus();
}

absl::Status L2Counters::Collect(Clock::time_point now) {
  ATTND_ASSIGN(const std::vector<Sample> samples, sampler_->Drain());
  for (const Sample& sample : samples) {
    if (!IsWhole(sample)) continue;
    Add(sample, total_);
    last_sample_ = now;
  }
  if (now - last_sample_ < kLongestSilence) return absl::OkStatus();
  return absl::UnavailableError("the GPU has stopped sampling its counters");
}

}  // namespace attnd::cuda
