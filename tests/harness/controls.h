// What a test may change in the harness, and read from it. It must do so between calls.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <utility>

namespace attnd::harness {

// A __syncthreads(): its file and line.
using Barrier = std::pair<std::string, int>;

enum class Operand : uint8_t { kNone, kA, kB, kD };

struct Controls {
  Barrier removed_barrier;
  Operand swapped = Operand::kNone;  // Two lanes of it trade places in every matrix instruction.
  bool check_races = true;           // Without this, only wrong results show a missing barrier.
  bool reverse_waves = false;
  bool count_conflicts = false;
  int xcds = 8;                            // In the device's partition.
  uint32_t xcd_step = 1;                   // Workgroup w runs on XCD (w * xcd_step) mod xcds.
  int64_t allocations_left = INT64_MAX;    // After these, the device is out of memory.
  bool lost = false;                       // Queries fail.
  std::function<void()> before_workgroup;  // May call the runtime.
};

struct Observations {
  std::set<Barrier> barriers;
  int64_t matrix_instructions = 0;
  // Of the copies from and to registered memory: those that were enqueued, and those that have run.
  int64_t direct_bytes = 0;
  int64_t direct_bytes_copied = 0;
  // With count_conflicts: the cycles that LDS takes with no conflict, and those that conflicts add.
  int64_t lds_cycles = 0;
  int64_t conflict_cycles = 0;
};

inline Controls controls;
inline Observations observations;

}  // namespace attnd::harness
