// The working memory of a CPU device, within one limit.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "kernels/api/backend.h"

namespace attnd::cpu {

// Keeps memory from call to call, since faulting in fresh pages can take as long as a projection
// that fills them. What is kept, lent and counted stays within the limit, as calls fit themselves
// to room(). Only what a call cannot run without may pass it, and admission counts that: a fused
// layer's q, k and v, and one tile's tokens of a projection's x. Thread-safe.
class Workspace {
 public:
  explicit Workspace(int64_t limit_bytes) : limit_(limit_bytes) {}

  // What is neither lent nor counted.
  int64_t room() const;
  // What is kept, lent or counted.
  int64_t held_bytes() const;

  // The buffer holds anything, and returns here when it is destroyed. One that passes the limit is
  // freed then.
  absl::StatusOr<std::unique_ptr<Buffer>> Borrow(int64_t bytes);
  // The same, or null if there is no room.
  std::unique_ptr<Buffer> TryBorrow(int64_t bytes);

  // Counts memory that lies elsewhere, or with a negative number ceases to.
  void Count(int64_t bytes);
  // The same, unless there is no room.
  bool TryCount(int64_t bytes);

 private:
  class Loan;
  using Buffers = std::multimap<int64_t, std::unique_ptr<Buffer>>;  // By size.

  absl::StatusOr<std::unique_ptr<Buffer>> Lend(int64_t bytes, bool needed);
  // These two need mutex_. The caller frees the evicted buffers once it has released that.
  int64_t IdleBytes() const;
  void EvictToLimit(Buffers& evicted);

  const int64_t limit_;
  mutable std::mutex mutex_;
  int64_t used_ = 0;  // Lent or counted.
  Buffers idle_;
};

}  // namespace attnd::cpu
