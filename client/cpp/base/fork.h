// What fork() does to the library. A child must leave alone all that it inherits, as the sockets,
// leases and regions are still its parent's, and it must be able to make clients of its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include <sys/types.h>

#include "absl/status/status.h"

namespace attnd::client {

// The process that made an object.
class OwningProcess {
 public:
  bool inherited() const { return pid_ != Current(); }
  // FAILED_PRECONDITION in any other process.
  absl::Status Check() const;

 private:
  static pid_t Current();

  pid_t pid_ = Current();
};

// This process's own T. It is never destroyed, and a forked child gets a new one.
template <typename T>
T& OfThisProcess() {
  struct Entry {
    OwningProcess origin;
    T value;
  };
  static constinit std::atomic<Entry*> current = nullptr;
  Entry* entry = current;
  if (entry != nullptr && !entry->origin.inherited()) return entry->value;
  auto fresh = std::make_unique<Entry>();
  return (current.compare_exchange_strong(entry, fresh.get()) ? fresh.release() : entry)->value;
}

// Never destroys an inherited object whose destructor would wait for the parent's threads.
template <typename T>
void Abandon(T object) {
  union Kept {
    ~Kept() {}  // NOLINT(modernize-use-equals-default): a default one would be deleted.
    T object;
  } const kept{std::move(object)};
}

// A forked child gets a copy of this shared mapping, until StopCopying.
void CopyOnFork(void* memory, int64_t size);
void StopCopying(void* memory);

}  // namespace attnd::client
