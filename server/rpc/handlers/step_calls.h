// The handler of Step, and the reading of batches and layers, which channels share with it.
#pragma once

#include "server/engine/step/layer_work.h"
#include "server/rpc/handlers/outputs.h"

namespace attnd::rpc {

absl::StatusOr<std::unique_ptr<engine::PlacedBatch>> TakeBatch(const Services& services,
                                                               v1::StepBatch& wire,
                                                               Operands& operands);

// Validates a layer, binds it to `step`, and finds its tensors. The work borrows all the arguments.
// `kept` is that of the stream or the channel, and null for a single call.
absl::StatusOr<std::unique_ptr<engine::LayerWork>> ReadLayer(
    const Services& services, const v1::StepRequest& request, engine::BoundStep& step,
    engine::KeptSelection* kept, Operands& operands, Outputs& outputs,
    engine::Admission::Reservation& reservation);

Method StepMethod();
Method StepStreamMethod();

}  // namespace attnd::rpc
