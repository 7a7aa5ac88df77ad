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
// Others pass them. The turn lasts until the visit is destroyed.
class Visit {
 public:
  // `selection` is borrowed.
  explicit Visit(const Selection& selection) : selection_(selection) {}
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit();

  // Lines up for the selection's sequences, and for `writer` if given. Returns true if it is this
  // visit's turn now. With false, `wake` is called when it is: under the pool's mutex, so it must
  // only pass the work to another thread. State that is released after this stays for the visit.
  absl::StatusOr<bool> Enter(std::optional<uint64_t> writer, std::function<void()> wake);

  Pool& pool() const { return *selection_.pool; }
  const Sequences& sequences() const { return selection_.sequences; }
  // These two are for after Enter.
  void* memory() const { return memory_->buffer->data(); }
  Track& writer() const { return *writer_; }

 private:
  void Join(Track& track);

  const Selection& selection_;
  std::shared_ptr<PoolMemory> memory_;  // Set once it has entered.
  std::shared_ptr<Writer> writer_;
  std::vector<Track*> tracks_;
  int64_t waits_ = 0;  // Tracks on which another visit is ahead.
  std::function<void()> wake_;
};

}  // namespace attnd::store
