// Sends a batch that is too large for one message as several.
#pragma once

#include "attnd/client.h"
#include "client/cpp/split/parts.h"

namespace attnd::client {

inline int64_t ValueDimOf(const v1::AttendRequest& request, const Tensors& tensors) {
  return tensors.v ? tensors.v.shape.back() : request.v_dim_in_k();
}

// Checks the settings and inputs that splitting relies on, which the other two need. The server
// checks the rest in each part.
absl::Status CheckCuttable(const v1::AttendRequest& request, const Tensors& tensors);

// Whether the request and its response are each within the limits.
bool Fits(const v1::AttendRequest& request, const Tensors& tensors, PartLimits limits);

// It is called on several threads at once.
using SendAttend =
    absl::FunctionRef<absl::StatusOr<v1::Execution>(const v1::AttendRequest&, const Tensors&)>;

// With the default `pipeline`, how a sequence is cut depends on that sequence alone, so
// batch_invariant still holds.
absl::StatusOr<v1::Execution> AttendInParts(const v1::AttendRequest& request,
                                            const Tensors& tensors, PartLimits limits,
                                            Pipeline pipeline, SendAttend send,
                                            const CallOptions& options = {});

}  // namespace attnd::client
