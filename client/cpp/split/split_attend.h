// Sends a batch that is too large for one message as several.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"
#include "client/cpp/split/parts.h"

namespace attnd::client {

using SendAttend = std::function<absl::StatusOr<v1::AttendResponse>(const v1::AttendRequest&)>;

// Whether the request and its response are each within the limits.
bool Fits(const v1::AttendRequest& request, PartLimits limits);

// How a sequence is cut depends on that sequence alone, so batch_invariant still holds.
absl::StatusOr<v1::AttendResponse> AttendInParts(const v1::AttendRequest& request,
                                                 PartLimits limits, const SendAttend& send);

}  // namespace attnd::client
