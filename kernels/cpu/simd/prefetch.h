// Software prefetches, for the reads that the hardware's prefetcher cannot predict.
#pragma once

#include <cstdint>

#include "kernels/base/host_device.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// A head's rows may lie pages apart. This many rows are prefetched before they are used.
inline constexpr int32_t kRowsAhead = 8;

// Inlined, since GCC drops a call whose only effect is to prefetch.
template <int Locality = kIntoL2>
ATTND_SHARED void Prefetch(const char* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(start + at, 0, Locality);
}

// A row need not start on a cache line.
template <int Locality = kIntoL2>
ATTND_SHARED void PrefetchRow(const char* row, int64_t bytes) {
  Prefetch<Locality>(row, bytes);
  __builtin_prefetch(row + bytes - 1, 0, Locality);
}

// Prefetches the rows that fall to [begin, end) of a product's `whole` extent.
ATTND_SHARED void PrefetchShare(RowsAhead ahead, int begin, int end, int whole) {
  const int last = ahead.count * (end < whole ? end : whole) / whole;
  for (int i = ahead.count * begin / whole; i < last; ++i) {
    PrefetchRow(ahead.rows[i], ahead.bytes);
  }
}

// Spreads the requests for some bytes evenly over a number of turns.
class Prefetcher {
 public:
  ATTND_SHARED Prefetcher(Ahead ahead, int64_t turns)
      : next_(ahead.start),
        end_(ahead.start + ahead.bytes),
        stride_((ahead.bytes + turns * kCacheLine - 1) / (turns * kCacheLine) * kCacheLine) {}

  ATTND_SHARED void Turn() {
    const int64_t bytes = end_ - next_ < stride_ ? end_ - next_ : stride_;
    Prefetch(next_, bytes);
    next_ += bytes;
  }

 private:
  const char* next_;
  const char* end_;
  int64_t stride_;
};

}  // namespace attnd::cpu
