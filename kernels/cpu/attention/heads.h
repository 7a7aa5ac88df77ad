// Turns a fused layer's QKV projection into attention's inputs.
#pragma once

#include <cstdint>

#include "kernels/api/backend.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// These arrays have the same layout as in Tensors.
struct SplitHeads {
  void* q;
  void* k;
  void* v;
};

// Applies the layer's HeadRules to one token's row of `joined`, the result of the QKV projection.
void MakeHeads(const MicroKernels& micro, const Problem& problem, const FusedLayer& layer,
               int64_t token, const void* joined, const SplitHeads& to);

}  // namespace attnd::cpu
