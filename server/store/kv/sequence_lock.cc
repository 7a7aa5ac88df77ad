#include "server/store/kv/sequence_lock.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace attnd::store {

absl::StatusOr<bool> SequenceLock::Enter(std::optional<uint64_t> writer,
                                         std::function<void()> wake) {
  logs_.reserve(sequences().size() + 1);
  const std::lock_guard lock(pool().mutex);
  if (pool().memory == nullptr) return Lost("pool", pool().handle);
  for (const auto& sequence : sequences()) {
    if (sequence->released) return Lost("sequence", sequence->handle);
  }
  if (writer) {
    ATTND_ASSIGN(writer_, pool().FindWriter(*writer));
  }
  memory_ = pool().memory;
  for (const auto& lease : selection_.leases) lease->BeginCall();
  wake_ = std::move(wake);
  if (writer_ != nullptr) Join(*writer_);
  for (const auto& sequence : sequences()) Join(*sequence);
  return waits_ == 0;
}

// A lock joins all its lines under one lock, so no two can be ahead of each other.
void SequenceLock::Join(WriteLog& log) {
  if (!log.waiters.empty() && log.waiters.back() == this) return;
  log.waiters.push_back(this);
  logs_.push_back(&log);
  if (log.waiters.size() > 1) ++waits_;
}

SequenceLock::~SequenceLock() {
  if (memory_ == nullptr) return;
  for (const auto& lease : selection_.leases) lease->EndCall();
  const std::lock_guard lock(pool().mutex);
  for (WriteLog* log : logs_) {
    std::vector<SequenceLock*>& waiters = log->waiters;
    const bool first = waiters.front() == this;
    waiters.erase(std::ranges::find(waiters, this));
    if (first && !waiters.empty() && --waiters.front()->waits_ == 0) waiters.front()->wake_();
  }
  pool().FreeReleased();
}

}  // namespace attnd::store
