// Runs a sample on a device.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/reference/projection.h"
#include "kernels/reference/sample.h"
#include "kernels/reference/select.h"

namespace attnd::reference {

// Copies of host bytes in a device's own memory. They last as long as this does.
class DeviceCopies {
 public:
  explicit DeviceCopies(MemoryManager& device) : device_(device) {}

  absl::StatusOr<void*> Upload(std::span<const uint8_t> bytes);
  absl::StatusOr<std::vector<CacheLayer>> Upload(std::span<const CacheBytes> caches);
  // These fill `bytes`, which already has its size.
  absl::Status Download(void* data, std::span<uint8_t> bytes) const;
  absl::Status Download(const CacheLayer& layer, CacheBytes& bytes) const;
  // An error unless the caches hold what the sample's should after its run.
  absl::Status CheckStored(std::span<const CacheLayer> caches, const Sample& sample) const;

 private:
  MemoryManager& device_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

// Fills the sample's outputs. Pages are put in the device's own memory for the run, and it is an
// error if they then hold anything but what they should.
absl::Status RunOn(Device& device, Sample& sample, std::span<const Pass> passes,
                   const RunControl& control = {});

absl::Status RunOn(Device& device, SelectSample& sample, const RunControl& control = {});

// Packs the sample's weight for the run, and fills its y.
absl::Status RunOn(Device& device, ProjectionSample& sample, const ProjectionKernel& kernel,
                   const ProjectionPlan& plan, const RunControl& control = {});

}  // namespace attnd::reference
