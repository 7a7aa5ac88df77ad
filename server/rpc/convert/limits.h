// What one call may ask for. Each limit is in GetStatus. The fixed ones keep sizes and offsets from
// overflowing, and the others are the operator's.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/api/problem.h"

namespace attnd::rpc {

inline constexpr int64_t kMaxSequences = 1 << 16;
inline constexpr int64_t kMaxHeads = 1 << 12;
inline constexpr int64_t kMaxLayers = 1 << 12;
inline constexpr int64_t kMaxRank = 4;
inline constexpr int64_t kMaxElements = int64_t{1} << 40;
inline constexpr int64_t kMaxTableEntries = 1 << 26;
// Counts fields, and the bytes of packed ones. The largest legal batch needs half of it.
inline constexpr int64_t kMaxFields = 1 << 21;
// The largest request that takes no room in the queue: of status, a renewal, health or reflection.
inline constexpr int64_t kMostUnqueuedBytes = 1 << 10;

struct Limits {
  absl::Status CheckSequences(const char* field, int64_t count) const;
  absl::Status CheckWork(double flops) const;
  // Of a call that also has `other_flops`. Near the limit it takes time for each query, so the
  // queries should be known to exist.
  absl::Status CheckWork(const Problem& problem, double other_flops = 0) const;

  int64_t sequences = kMaxSequences;
  // Three times a causal prefill of a million tokens at 128 heads of size 128.
  int64_t call_gflop = 100'000'000;
  int64_t streams = 1 << 12;
  int64_t channels = 256;  // Each has a thread.
};

}  // namespace attnd::rpc
