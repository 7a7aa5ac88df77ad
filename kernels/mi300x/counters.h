// Each XCD's L2 hits and misses, from rocprofiler-sdk's device counting service. It counts beside
// running kernels, where dispatch profiling would make them take turns.
#pragma once

#include <memory>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/mi300x/xcds.h"

namespace attnd::mi300x {

// One of the devices that a GPU is divided into.
struct Partition {
  PciAddress address;
  int index = 0;  // Among the devices that HIP shows at that address.
  int count = 1;
  int xcds = 1;
};

// The counts cover every process on the device. Thread-safe.
class L2Counters {
 public:
  virtual ~L2Counters() = default;
  // The counts since Profiler::Start returned this object.
  virtual absl::StatusOr<std::vector<CacheCounts>> Read() = 0;
};

// The SDK takes one tool from a process, and keeps it to the end. Thread-safe.
class Profiler {
 public:
  // Loads `library`, and must come before the first call of HIP. The profiler is never destroyed.
  static absl::StatusOr<Profiler*> Register(const char* library);

  virtual ~Profiler() = default;
  // HIP must have started. It may be called again for the same partition.
  virtual absl::StatusOr<std::unique_ptr<L2Counters>> Start(const Partition& partition) = 0;
};

}  // namespace attnd::mi300x
