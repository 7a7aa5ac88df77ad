// Validates steps and their batches, and turns them into plain structs.
#pragma once

#include <memory>

#include "server/rpc/convert/operands.h"
#include "server/rpc/convert/step_inputs.h"

namespace attnd::rpc {

// Copies all that it needs out of the message and of regions.
absl::StatusOr<std::unique_ptr<engine::PlacedBatch>> ReadBatch(v1::StepBatch& wire,
                                                               store::Store& store,
                                                               Operands& operands);

// Sets the layer's options, and its call's spec and inputs.
absl::Status ReadStep(const v1::StepRequest& request, Operands& operands, StepInputs& step);

}  // namespace attnd::rpc
