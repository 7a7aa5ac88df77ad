// An NVIDIA GPU's L2 hits and misses, summed from samples of its counters.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "kernels/api/backend.h"
#include "kernels/nvidia/counters/pm_sampler.h"

namespace attnd::cuda {

// The counts cover every process on the GPU. Thread-safe.
class L2Counters {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds kRetryInterval{10};
  // Samples come whether or not the GPU is busy, so this long without one is a fault.
  static constexpr std::chrono::seconds kLongestSilence{5};

  // The constructor neither loads CUPTI nor claims the counters.
  L2Counters(std::string cupti_file, int device);
  ~L2Counters();

  // The first call starts the counting, and further calls must come every few seconds, or samples
  // are lost and a call fails. A failure gives up the counters. Unless the failure is permanent, a
  // call tries to claim them again, once in each kRetryInterval.
  absl::StatusOr<CacheCounts> Read(Clock::time_point now);

 private:
  absl::Status Start(Clock::time_point now);
  absl::Status Collect(Clock::time_point now);

  const std::string cupti_file_;
  const int device_;
  std::unique_ptr<PmSampler> sampler_;
  absl::Status failure_;  // Why there is no sampler.
  Clock::time_point next_start_ = Clock::time_point::min();
  Clock::time_point last_sample_;
  CacheCounts total_;
};

}  // namespace attnd::cuda
