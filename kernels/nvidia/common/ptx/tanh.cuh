// tanh with a relative error of about 3e-6. The hardware's own is good to 5e-4, which a cap of 50
// would turn into an error of 0.025 in a score.
#pragma once

#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::cuda {

// Near 0 it is a minimax polynomial, as the exponential form would cancel there.
__device__ __forceinline__ float Tanh(float x) {
  const float u = x * x;
  const float small = x * fmaf(fmaf(fmaf(-0.04145844f, u, 0.13089976f), u, -0.33319474f), u, 1);
  const float large = 1 - __fdividef(2, Exp2(2 * kLog2E * x) + 1);
  return fabsf(x) <= 0.6f ? small : large;
}

}  // namespace attnd::cuda
