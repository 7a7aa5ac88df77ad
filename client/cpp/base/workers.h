// The library's threads, which start as they are needed and end when they have been idle a while.
#pragma once

#include <functional>
#include <vector>

#include "client/cpp/base/budget.h"

namespace attnd::client {

// Runs `call` on another thread. Past 256 calls of one `owner` they queue, until their turn or
// until they are cancelled or their time is up.
void StartCall(const void* owner, const CallOptions& options,
               std::function<void(const CallOptions&)> call);

// Waits for those that have been started, but no longer than `timeout`.
void AwaitStartedCalls(absl::Duration timeout);

// Runs `call` on another thread, which goes on alone if the budget ends first.
absl::Status RunDetached(const Budget& budget, std::function<void()> call);

// Runs `call` for 0 to count - 1 at once, the first on this thread, and waits for them all.
std::vector<absl::Status> Together(size_t count, const CallOptions& options,
                                   absl::FunctionRef<absl::Status(size_t)> call);

}  // namespace attnd::client
