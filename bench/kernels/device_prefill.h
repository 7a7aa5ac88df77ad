// An even prefill batch whose tensors are made in a device's own memory, so that it may be far
// larger than the host's. A few rows of its result are held against the reference.
#pragma once

#include <memory>
#include <vector>

#include "kernels/api/backend.h"

namespace attnd::bench {

class DevicePrefill {
 public:
  // Borrows both. The sequences are all alike, and K and V have equal head sizes. Fails with
  // RESOURCE_EXHAUSTED when the tensors do not fit.
  static absl::StatusOr<std::unique_ptr<DevicePrefill>> Make(Device& device,
                                                             const Problem& problem);

  // Runs the pass once, and fails if a sampled row is unwritten or beyond the tolerance.
  absl::StatusOr<Seconds> RunAndCheck(const Pass& pass);

 private:
  DevicePrefill(Device& device, const Problem& problem);

  int64_t vector_bytes() const { return int64_t{problem_.key_dim} * SizeOf(problem_.dtype); }
  absl::StatusOr<void*> Allocate(int64_t bytes);
  absl::StatusOr<void*> Repeat(const std::vector<uint8_t>& pattern, int64_t bytes);
  std::vector<uint8_t> HeadOf(const std::vector<uint8_t>& pattern, int64_t first, int64_t tokens,
                              int32_t head, int32_t heads) const;
  void SampleRows();

  Device& device_;
  const Problem& problem_;
  // Each input repeats one of these. Caches go by address, so they gain nothing from that.
  std::vector<uint8_t> q_;
  std::vector<uint8_t> k_;
  std::vector<uint8_t> v_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  Tensors tensors_;
  std::vector<void*> sampled_;  // Rows of `out`.
  std::vector<double> expected_;
};

}  // namespace attnd::bench
