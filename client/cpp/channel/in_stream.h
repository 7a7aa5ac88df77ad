// Attend and Project in the order of a GPU's stream, with no wait on the host.
#pragma once

#include "client/cpp/state/sessions.h"

namespace attnd::client {

// Whether the caller allows it, and all the tensors are on a GPU and have elements. A call with
// indices never does, since it may be refused for their values.
bool GoesInStream(const CallOptions& options, const Tensors& tensors);

// Runs a call whose tensors are on a GPU. `call` has its settings, and `blocking` runs it in the
// ordinary way. That is done unless the session has seen the same call succeed and shares the GPU,
// so a refusal always reaches its own caller.
//
// A call that fails later leaves NaN in what it has not written, and the next gets its error.
absl::StatusOr<v1::Execution> RunInStream(
    Sessions& sessions, v1::ChannelRequest call, const Tensors& tensors, const Budget& budget,
    absl::FunctionRef<absl::StatusOr<v1::Execution>()> blocking);

}  // namespace attnd::client
