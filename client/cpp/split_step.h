// Sends a step that is too large for one message as several.
#pragma once

#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"
#include "client/cpp/parts.h"

namespace attnd::client {

// In both functions `batch` stands for the request's own, which a stream may have left out.

// Whether the request and its response are each within the limits.
bool Fits(const v1::StepRequest& request, const v1::StepBatch& batch, PartLimits limits);

using SendStep = absl::FunctionRef<absl::StatusOr<v1::StepResponse>(const v1::StepRequest&)>;

// The lengths that sequences of the server's pool had before a part appended to them, by handle.
using GrownSequences = std::map<uint64_t, int64_t>;

// Each part has a batch and no `order`. `grown` says what to undo after a failure.
absl::StatusOr<v1::StepResponse> StepInParts(const v1::StepRequest& request,
                                             const v1::StepBatch& batch, PartLimits limits,
                                             SendStep send, GrownSequences& grown);

// The fields that a step's parts have in common: all but its batch, tensors and order.
v1::StepRequest SettingsOf(const v1::StepRequest& request);

}  // namespace attnd::client
