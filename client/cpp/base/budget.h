// How long a call may go on, and how it waits.
#pragma once

#include <chrono>
#include <cstdint>

#include "attnd/client.h"
#include "client/cpp/base/errors.h"

namespace attnd::client {

// absl::Now may take a lock, which a forked child could find held.
inline absl::Time Now() { return absl::FromChrono(std::chrono::system_clock::now()); }

// The time and the stop token that all messages of one call share.
struct Budget : CallOptions {
  // The longest that a thread waits without asking whether the call is interrupted.
  static constexpr absl::Duration kSlice = absl::Milliseconds(50);

  explicit Budget(const CallOptions& options, bool uses_state = true)
      : CallOptions(options), deadline(Now() + options.timeout), on_state(uses_state) {}
  static Budget Stateless(const CallOptions& options) { return Budget(options, false); }

  // For a further call that must end by the same deadline.
  CallOptions Left() const;
  // For one attempt among several, whose own retries would multiply with theirs.
  Budget Once() const;

  // CANCELLED or DEADLINE_EXCEEDED if the call must end.
  absl::Status Check() const;
  // Waits for poll's `events` on a descriptor, but not past `until`. Returns whether they came.
  absl::StatusOr<bool> Await(int descriptor, int16_t events,
                             absl::Time until = absl::InfiniteFuture()) const;

  absl::Time deadline;
  // How long to poll for an answer before sleeping, unless that has not paid lately.
  absl::Duration poll_for;
  bool on_state;  // If set, an address where nothing listens is reported as "cache lost".
};

// For calls that free state in a destructor, which must not wait for a dead server.
inline const CallOptions kCleanupOptions = {.timeout = absl::Seconds(1),
                                            .reconnect_for = absl::ZeroDuration()};

// Never 0.
uint64_t RandomId();

// Sleeps, and returns early on a stop request.
void Pause(absl::Duration duration, const std::stop_token& stop);

// Repeats `attempt`, with growing pauses, while the server is busy or unreachable. A stateless
// call that a draining server refuses may find another server, or its successor.
absl::Status Retry(const Budget& budget, absl::FunctionRef<absl::Status()> attempt);

}  // namespace attnd::client
