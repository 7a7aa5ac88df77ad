// The door for steps and their batches.
#pragma once

#include <memory>

#include "server/engine/step/step_run.h"
#include "server/rpc/convert/operands.h"

namespace attnd::rpc {

struct PlacedBatch {
  explicit PlacedBatch(const store::Budget& budget) : batch(budget) {}

  store::Batch batch;
  engine::Placement placement;  // Names the pool's device.
};

// Copies all that it needs out of the message and of regions.
absl::StatusOr<std::unique_ptr<PlacedBatch>> ReadBatch(v1::StepBatch& wire, store::Store& store,
                                                       Operands& operands);

// Sets the call's spec, its problem and its inputs. It must have its batch.
absl::Status ReadStep(const v1::StepRequest& request, engine::Engine& engine, Operands& operands,
                      engine::StepCall& call);

}  // namespace attnd::rpc
