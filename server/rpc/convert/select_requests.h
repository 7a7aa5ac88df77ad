// Validates a step that selects keys, and one that uses a kept selection.
#pragma once

#include "server/rpc/convert/operands.h"
#include "server/rpc/convert/step_inputs.h"

namespace attnd::rpc {

// That the request sets nothing that Select lacks.
absl::Status CheckSelectAlone(const v1::StepRequest& request);

// Sets the layer's `select`, but for its result. `step` must have its heads and options.
absl::Status ReadSelect(const v1::Select& wire, Operands& operands, StepInputs& step);

// Gives the step the lists of the kept selection. Whose they are is checked in the step's turn.
absl::Status ReadUseOfSelection(StepInputs& step);

}  // namespace attnd::rpc
