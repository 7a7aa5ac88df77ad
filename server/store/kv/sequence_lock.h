// One call's hold on a pool: it keeps the state alive, and takes turns with other calls.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "server/store/kv/pool.h"

namespace attnd::store {

// The state that a call names. Holding it keeps no pages or device memory.
struct Selection {
  std::shared_ptr<Pool> pool;
  Sequences sequences;                         // In the call's order.
  std::vector<std::shared_ptr<Lease>> leases;  // Those that own the above, each once.
};

// Calls that share a sequence or a writer have their turns one at a time, in order of arrival.
// Others pass them. The turn lasts until the lock is destroyed.
class SequenceLock {
 public:
  // `selection` is borrowed.
  explicit SequenceLock(const Selection& selection) : selection_(selection) {}
  SequenceLock(const SequenceLock&) = delete;
  SequenceLock& operator=(const SequenceLock&) = delete;
  ~SequenceLock();

  // Lines up for the selection's sequences, and for `writer` if given. Returns true if it is this
  // lock's turn now. With false, `wake` is called when it is: under the pool's mutex, so it must
  // only pass the work to another thread. State that is released after this stays for the lock.
  absl::StatusOr<bool> Enter(std::optional<uint64_t> writer, std::function<void()> wake);

  Pool& pool() const { return *selection_.pool; }
  const Sequences& sequences() const { return selection_.sequences; }
  // These two are for after Enter.
  void* memory() const { return memory_->buffer->data(); }
  WriteLog& writer() const { return *writer_; }

 private:
  void Join(WriteLog& log);

  const Selection& selection_;
  std::shared_ptr<DeviceMemory> memory_;  // Set once it has entered.
  std::shared_ptr<Writer> writer_;
  std::vector<WriteLog*> logs_;
  int64_t waits_ = 0;  // Write logs on which another lock is ahead.
  std::function<void()> wake_;
};

}  // namespace attnd::store
