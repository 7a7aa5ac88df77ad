// Validates weights, projections and the fused part of a step, and turns them into plain structs.
#pragma once

#include "server/rpc/convert/operands.h"
#include "server/rpc/convert/step_inputs.h"

namespace attnd::rpc {

absl::StatusOr<store::WeightSpec> ReadWeightSpec(const v1::WeightSpec& wire);

// A Project call, but for its y.
struct ProjectInputs {
  Projection projection;  // It has one token if the call has none.
  engine::WeightOperand weight;
  TokenRows rows;
  engine::ProjectionPlacement wish;
  std::string device;  // Empty leaves the choice to the engine.
};

absl::StatusOr<ProjectInputs> ReadProject(const v1::ProjectRequest& request, Operands& operands);

// `field` is the message's path with a final dot, or empty for a request.
absl::StatusOr<Projection> ReadProjection(const std::string& field,
                                          const v1::ExplainProjectionRequest& wire);
absl::StatusOr<engine::ProjectionPlacement> ReadWish(const v1::ProjectionOptions& options);
absl::StatusOr<engine::ImaginedDevice> ReadImaginedDevice(
    const v1::ExplainProjectionRequest& request);

// Sets the call's `fused` but for its y, and the query heads and options. `step` must have its
// layer, type and other sizes. The projections have one token if
// the step has none.
absl::Status ReadFusedStep(const v1::StepRequest& request, Operands& operands, StepInputs& step);

}  // namespace attnd::rpc
