#include "server/store/kv/sequence_lock.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace attnd::store {

absl::StatusOr<bool> Visit::Enter(std::optional<uint64_t> writer, std::function<void()> wake) {
  tracks_.reserve(sequences().size() + 1);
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

// A visit joins all its lines under one lock, so no two can be ahead of each other.
void Visit::Join(Track& track) {
  if (!track.line.empty() && track.line.back() == this) return;
  track.line.push_back(this);
  tracks_.push_back(&track);
  if (track.line.size() > 1) ++waits_;
}

Visit::~Visit() {
  if (memory_ == nullptr) return;
  for (const auto& lease : selection_.leases) lease->EndCall();
  const std::lock_guard lock(pool().mutex);
  for (Track* track : tracks_) {
    std::vector<Visit*>& line = track->line;
    const bool first = line.front() == this;
    line.erase(std::ranges::find(line, this));
    if (first && !line.empty() && --line.front()->waits_ == 0) line.front()->wake_();
  }
  pool().FreeReleased();
}

}  // namespace attnd::store
