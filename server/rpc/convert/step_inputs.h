// One layer of a step, while its request is read.
#pragma once

#include "server/engine/step/layer_run.h"

namespace attnd::rpc {

struct StepInputs {
  engine::BoundStep& bound;
  store::Batch& batch = bound.batch();
  Problem options;  // Its type, heads and options.
  engine::LayerCall call;
};

}  // namespace attnd::rpc
