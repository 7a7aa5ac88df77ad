// A host or GPU region that is filled with one tensor after another.
#pragma once

#include <cstdint>

#include "client/cpp/state/shared_memory.h"

namespace attnd::test {

// Throws cli::Failure.
class RegionBuffer {
 public:
  // Each tensor starts at a multiple of this.
  static constexpr int64_t kAlignment = 256;

  explicit RegionBuffer(client::SharedMemory shared) : shared_(std::move(shared)) {}

  const client::Region& region() const { return shared_.region; }

  // Takes the next `size` bytes, for an output.
  v1::RegionSlice Reserve(int64_t size);
  // Moves an inline tensor's data into the region.
  void Place(v1::Tensor& tensor);

  // Fills a slice with bytes that are NaN in every float type, so that a stale result shows.
  void Spoil(const v1::RegionSlice& slice);
  // The same tensor, inline.
  v1::Tensor Fetch(v1::Tensor tensor) const;
  // Fetches an output, and spoils it for the next call.
  v1::Tensor Take(const v1::Tensor& tensor);

 private:
  client::TensorView At(const v1::RegionSlice& slice) const;

  client::SharedMemory shared_;
  int64_t used_ = 0;
};

}  // namespace attnd::test
