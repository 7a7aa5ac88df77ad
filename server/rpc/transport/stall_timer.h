// Tells when a transfer has stopped moving.
#pragma once

#include <cstdint>

namespace attnd::rpc {

// It counts ticks and not time, so a pause of the server's own is not held against a client.
class StallTimer {
 public:
  void Moved(int64_t bytes) {
    moved_ += bytes;
    if (moved_ >= kLeastBytes) Reset();
  }
  void Reset() { moved_ = ticks_ = 0; }
  // For each tick of a transfer that is under way. Returns whether it has stalled.
  bool Tick(int64_t most_ticks) { return ++ticks_ > most_ticks; }

 private:
  // What counts as moving, so that a trickle cannot hold memory either.
  static constexpr int64_t kLeastBytes = 256 << 10;

  int64_t moved_ = 0;
  int64_t ticks_ = 0;
};

}  // namespace attnd::rpc
