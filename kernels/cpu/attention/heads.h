// Turns a fused layer's first product into attention's inputs.
#pragma once

#include <cstdint>

#include "kernels/api/backend.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// Laid out as in Tensors.
struct SplitHeads {
  void* q;
  void* k;
  void* v;
};

// Takes one token's row of `joined`, the layer's first product, through the layer's head rules.
void MakeHeads(const MicroKernels& micro, const Problem& problem, const FusedLayer& layer,
               int64_t token, const void* joined, const SplitHeads& to);

}  // namespace attnd::cpu
