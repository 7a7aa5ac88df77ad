// The projection kernels for sm_80 and later.
#pragma once

#include "kernels/nvidia/common/launch.h"

namespace attnd::cuda {

// Every type and size.
ProjectionSpec ProjectKernel();
// Up to 16 tokens.
ProjectionSpec ProjectFewKernel();

// Fast kernels need aligned rows. Tensor cores truncate as they add, which a longer sum would show.
inline bool HasPlainInputs(const Projection& projection) {
  return projection.inputs * SizeOf(projection.dtype) % 16 == 0 && projection.inputs <= 1 << 16;
}

}  // namespace attnd::cuda
