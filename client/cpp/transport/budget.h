// How long a call may go on.
#pragma once

#include "absl/time/clock.h"
#include "attnd/client.h"

namespace attnd::client {

// The time and the stop token that all messages of one call share.
struct Budget : CallOptions {
  explicit Budget(const CallOptions& options, bool uses_state = true)
      : CallOptions(options), deadline(absl::Now() + options.timeout), on_state(uses_state) {}
  static Budget Stateless(const CallOptions& options) { return Budget(options, false); }

  // For a further call that must end by the same deadline.
  CallOptions Left() const { return {deadline - absl::Now(), retry_for, stop, reconnect_for}; }

  absl::Time deadline;
  bool on_state;  // If set, an address where nothing listens is reported as "cache lost".
};

// For calls that free state in a destructor, which must not wait for a dead server.
inline const CallOptions kCleanupOptions = {.timeout = absl::Seconds(1),
                                            .reconnect_for = absl::ZeroDuration()};

}  // namespace attnd::client
