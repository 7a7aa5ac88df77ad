// The scratch memory of a projection on the CPU, which grows with its tokens.
#pragma once

#include "kernels/api/projection.h"

namespace attnd::cpu {

// What a ProductRun holds: x in f32, and where each token's rows of x and y are. The clients leave
// room for it when they split a call.
inline int64_t ScratchBytes(const Projection& projection) {
  return projection.tokens *
         (int64_t{projection.inputs} * SizeOf(DType::kF32) + int64_t{2 * sizeof(void*)});
}

}  // namespace attnd::cpu
