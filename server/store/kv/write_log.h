// The order of the calls on one sequence, or from one writer of a caller's pool.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace attnd::store {

class SequenceLock;

struct WriteOrder {
  uint64_t number = 0;
  uint64_t writer = 0;
};

enum class WriteKind : uint8_t { kStep, kReserve, kTruncate, kWritePages, kCopyPages };

// A write's number, and a digest of where it writes, which tells a retry from a reused number.
struct WriteId {
  uint64_t number = 0;
  uint64_t digest = 0;
};

template <typename... Places>
WriteId IdOfWrite(uint64_t number, WriteKind kind, const Places&... places) {
  return {number, absl::HashOf(kind, places...)};
}

struct WriteLog {
  // Whether `write` repeats the last one, or ABORTED if it may not land. `kind` and `name` say
  // whose write log this is.
  absl::StatusOr<bool> IsRetry(const WriteId& write, const char* kind, uint64_t name) const {
    if (write.number > last.number) return false;
    if (write.number == last.number && write.digest == last.digest) return true;
    return absl::AbortedError(absl::StrCat(
        "order.number is ", write.number, ", but ", kind, " ", name, " has already had ",
        write.number == last.number ? "a different write " : "write ", last.number));
  }

  std::vector<SequenceLock*> waiters;  // In order of arrival. Guarded by the pool's mutex.
  WriteId last;                        // The last committed write. For the lock that has its turn.
};

}  // namespace attnd::store
