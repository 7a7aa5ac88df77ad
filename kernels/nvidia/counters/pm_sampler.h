// CUPTI's PM sampling: the GPU writes its counters to a buffer at intervals, beside running
// kernels. Nothing here is thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/nvidia/counters/cupti.h"

struct CUpti_PmSampling_Object;
struct CUpti_Profiler_Host_Object;

namespace attnd::cuda {

// What one interval saw, in sectors of 32 bytes.
struct Sample {
  double asked_of_l2 = 0;     // By the multiprocessors, to read or to write.
  double read_from_dram = 0;  // For them, or for a copy.
};

// How one kind of chip counts a Sample. Making it needs no GPU.
class SampleFormat {
 public:
  // `chip` is a name such as GH100.
  static absl::StatusOr<std::unique_ptr<SampleFormat>> For(const Cupti& cupti, const char* chip);
  explicit SampleFormat(const Cupti& cupti) : cupti_(cupti) {}
  SampleFormat(const SampleFormat&) = delete;
  ~SampleFormat();

  std::span<const char*> metrics() { return metrics_; }
  std::span<const uint8_t> configuration() const { return configuration_; }
  absl::StatusOr<Sample> Evaluate(std::span<const uint8_t> decoded, size_t index);

 private:
  absl::Status Configure(const char* chip, const char* dram_metric);

  const Cupti cupti_;
  CUpti_Profiler_Host_Object* evaluator_ = nullptr;
  std::array<const char*, 2> metrics_{};  // Parallel to a Sample's fields.
  std::vector<uint8_t> configuration_;
};

// Holds one GPU's counters for as long as it lives. No other process can use them meanwhile.
class PmSampler {
 public:
  static absl::StatusOr<std::unique_ptr<PmSampler>> Start(const Cupti& cupti, int device);
  explicit PmSampler(const Cupti& cupti) : cupti_(cupti) {}
  PmSampler(const PmSampler&) = delete;
  ~PmSampler();

  // The intervals that have ended since the last call. After an error, such as DATA_LOSS when the
  // buffer has overflowed, the sampler is of no further use.
  absl::StatusOr<std::vector<Sample>> Drain();

 private:
  absl::Status Open(int device);
  absl::StatusOr<size_t> Decode();

  const Cupti cupti_;
  std::unique_ptr<SampleFormat> format_;  // CUPTI borrows its configuration.
  CUpti_PmSampling_Object* sampler_ = nullptr;
  bool started_ = false;
  std::vector<uint8_t> decoded_;
};

}  // namespace attnd::cuda
