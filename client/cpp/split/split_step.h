// Sends a step that is too large for one message as several.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "attnd/cache.h"
#include "client/cpp/split/parts.h"
#include "client/cpp/transport/connection.h"

namespace attnd::client {

struct WholeStep {
  bool writes() const { return tensors.k || request.has_fused(); }
  // Rows of k belong to sequences only in the server's pool: in a caller's they belong to slots.
  bool owns_keys() const { return tensors.k && batch.tables().empty(); }
  // The rows of q and k that a sequence takes.
  int64_t Queries(const v1::StepSequence& each) const { return tensors.q ? each.queries() : 0; }
  int64_t Keys(const v1::StepSequence& each) const { return owns_keys() ? AppendedBy(each) : 0; }
  // Lk.
  int64_t Length(const v1::StepSequence& each) const {
    return batch.tables().empty() ? Moved(each.position(), AppendedBy(each)) : each.keys();
  }

  const v1::StepRequest& request;  // Its settings.
  const v1::StepBatch& batch;
  // Without `out`, the outputs come in the response.
  const Tensors& tensors;
  // The last dimension of `out`, if it is known. Otherwise a fused step's is taken to be no more
  // than the hidden states' width.
  std::optional<int64_t> outputs;
};

// Checks the fields that splitting relies on. The server checks the others in each part.
absl::Status CheckCuttable(const WholeStep& step);
// For a sequence of the server's pool, once the step has passed that.
absl::Status CheckMaskWidth(const v1::StepSequence& sequence, int index);

// Whether the request and its response are each within the limits.
bool Fits(const WholeStep& step, PartLimits limits);

using SendStep = absl::FunctionRef<absl::StatusOr<v1::StepResponse>(
    const Batch&, const v1::StepRequest&, const Tensors&)>;

// The lengths that sequences of the server's pool had before a step took pages for them, by handle.
using GrownSequences = std::map<uint64_t, int64_t>;

// The step has no `order`. `grown` gets what to undo on a failure.
absl::StatusOr<v1::StepResponse> StepInParts(const WholeStep& step, PartLimits limits,
                                             SendStep send, GrownSequences& grown);

// Sends the CHECK or RESERVE phase of a step in the server's pool, in as few messages as fit.
absl::Status Announce(const WholeStep& step, v1::StepPhase phase, PartLimits limits, SendStep send,
                      GrownSequences& grown);

// Truncates one layer of the sequences to their earlier lengths. Returns whether that succeeded.
bool Undo(Connection& connection, WriteNumbers& numbers, int64_t layer,
          const GrownSequences& grown);

}  // namespace attnd::client
