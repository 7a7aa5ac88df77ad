// One layer of a step, while its request is read.
#pragma once

#include "server/engine/step/layer_work.h"

namespace attnd::rpc {

struct StepInputs {
  engine::BoundStep& bound;
  store::Batch& batch = bound.batch();
  Problem options;  // Its type, heads and options.
  engine::LayerInputs layer;
};

}  // namespace attnd::rpc
