// Lends stream contexts to calls.
#pragma once

#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/gpu/stream_context.h"
#include "kernels/gpu/table_cache.h"

namespace attnd::gpu {

struct StreamSlot {
  explicit StreamSlot(std::unique_ptr<StreamContext> opened)
      : context(std::move(opened)), tables(*context) {}

  std::unique_ptr<StreamContext> context;
  TableCache tables;
  bool spare = false;  // Opened for a call that passes others.
};

// Stream contexts of one priority. Thread-safe.
class StreamPool {
 public:
  struct GiveBack {
    StreamPool* pool;
    void operator()(StreamSlot* slot) const;
  };
  // Frees the call's memory when it ends, so no kernel may be using that by then.
  using Loan = std::unique_ptr<StreamSlot, GiveBack>;

  absl::Status Open(int count, bool high_priority, bool poison);

  // Makes GPU `device` the thread's own, and waits for a free slot. The calls that hold the slots
  // may be waiting for one that has a Turn, so that one gets a spare slot, memory permitting.
  absl::StatusOr<Loan> Borrow(int device, bool has_turn = false);
  // The same, but null if none is free.
  Loan TryBorrow(int device);

 private:
  std::unique_ptr<StreamSlot> Take();
  std::unique_ptr<StreamSlot> TakeOrOpen();
  std::unique_ptr<StreamSlot> Pop();

  bool poison_ = false;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<StreamSlot>> idle_;
};

}  // namespace attnd::gpu
