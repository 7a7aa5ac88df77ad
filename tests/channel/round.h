// A step in which one side of a channel is killed or stopped.
#pragma once

#include <chrono>
#include <string>

#include <sys/types.h>

#include "tests/channel/model.h"

namespace attnd::test {

// Every 12 rounds in a row have each transport, victim and signal. The number seeds the rest.
struct Round {
  enum class Moment : uint8_t { kBeforePost, kAfterPost, kDelayed };

  explicit Round(int number);

  // With a kill, only the loss of the connection can release the other side in time.
  absl::Duration timeout() const;

  int number;
  Transport transport;
  bool hits_server;
  int signal;
  int layer;
  Moment moment;
  std::chrono::microseconds delay;  // From before the layer's post.
  Tokens tokens;
};

void PrintTo(const Round& round, std::ostream* out);

// Runs the round's step, and signals `victim`, which is this process or its child, at the round's
// moment. Gives the status of End, which is called after the signal has taken effect. It throws if
// End succeeds with other outputs than `expected` has.
absl::Status StepAndSignal(const Round& round, Channel& channel, int gpu,
                           const client::Batch& batch, const Forward& expected, pid_t victim);

// The client of a round, in a process of its own. It gives that process's exit status.
inline constexpr int kStepFailed = 2;
int RunVictim(const Round& round, const std::string& address, int gpu, const std::string& batch);

}  // namespace attnd::test
