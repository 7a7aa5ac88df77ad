// Whether a device still works, and what its hardware has counted.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"

namespace attnd {

// What the hardware has counted in one domain's L2 since the device was opened.
struct CacheCounts {
  uint64_t hit_bytes = 0;
  uint64_t miss_bytes = 0;
};

// All methods are thread-safe, and may block.
class HealthMonitor {
 public:
  virtual ~HealthMonitor() = default;

  // Ask after a call has failed. An error means that no later call of this process can succeed.
  virtual absl::Status Health() { return absl::OkStatus(); }

  // Parallel to Topology::domains, and never falling. The error says why the counters cannot be
  // read at present: a later call may succeed. Counting may start only with the first call, and
  // may need one every few seconds.
  virtual absl::StatusOr<std::vector<CacheCounts>> ReadCounters() {
    return absl::UnimplementedError("the back end reads no hardware counters");
  }
};

// What ReadCounters gives without BackendOptions::hardware_counters.
inline absl::Status CountersAreOff() {
  return absl::UnimplementedError("--hardware-counters is off");
}

}  // namespace attnd
