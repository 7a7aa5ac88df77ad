// What a device allocates to run a projection, which admission counts beside the call's tensors.
#pragma once

#include "kernels/cpu/projection/projection_scratch.h"
#include "server/engine/devices/worker.h"

namespace attnd::engine {

// For a weight that is not resident. With few outputs, padding makes it many times WeightBytes.
inline int64_t PackedBytes(const Worker& worker, const Projection& projection) {
  return worker.runtime()->PackedBytes(projection.dtype, projection.outputs, projection.inputs);
}

// Of the host's memory.
inline int64_t ScratchBytes(const Worker& worker, const Projection& projection) {
  return worker.is_gpu() ? 0 : cpu::ScratchBytes(projection);
}

}  // namespace attnd::engine
