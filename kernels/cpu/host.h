// This machine's cache domains, and where each worker thread runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/api/topology.h"

namespace attnd::cpu {

struct Seat {
  int domain = 0;
  std::vector<int> cpus;  // The logical CPUs that the worker is pinned to.
};

struct Host {
  std::string model;
  int64_t memory_bytes = 0;
  Topology topology;  // Only the domains that have a worker.
  std::vector<Seat> seats;
};

// Seats `threads` workers on the CPUs that the process may use. 0 asks for one on each physical
// core, but no more than `cpu_limit` pays for.
absl::StatusOr<Host> DescribeHost(int threads, std::optional<double> cpu_limit);

}  // namespace attnd::cpu
