// One layer of a step, while its request is read.
#pragma once

#include "server/engine/step/layer_work.h"

namespace attnd::rpc {

struct StepInputs {
  engine::BoundStep& bound;
  engine::KeptSelection* kept;  // That of its stream or channel. Null for a single call.
  store::Batch& batch = bound.batch();
  Problem options;  // Its type, heads and options.
  engine::LayerInputs layer;
};

}  // namespace attnd::rpc
