// This machine's cache domains and memory, and where each worker thread runs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/api/topology.h"

namespace attnd::cpu {

// The processors whose cache events are known.
enum class Processor : uint8_t { kOther, kA64fx, kIntel, kZen3OrLater };

struct CoreSlot {
  int domain = 0;
  std::vector<int> cpus;  // The logical CPUs that the worker is pinned to.
  int home = 0;
};

struct NumaNode {
  int number = 0;         // The system's.
  std::vector<int> cpus;  // Those of its workers.
};

struct Host {
  std::string model;
  Processor processor = Processor::kOther;
  int64_t memory_bytes = 0;
  Topology topology;  // Only the domains that have a worker.
  std::vector<CoreSlot> slots;
  std::vector<NumaNode> homes;  // Empty unless the topology has several.
};

// Asks the processor, since hwloc 2.9 names none that is 64-bit Arm.
bool IsA64fx();

// Places `threads` workers on the CPUs that the process may use, but for an A64FX's assistant
// cores. 0 asks for one on each physical core, but no more than `cpu_limit` pays for.
absl::StatusOr<Host> DescribeHost(int threads, std::optional<double> cpu_limit,
                                  bool a64fx = IsA64fx());

// Where the system refuses, the thread runs unpinned and gives the same results.
void PinThisThread(const std::vector<int>& cpus);

}  // namespace attnd::cpu
