// Applies the scales of a tile's keys around the softmax, so that the products take the codes as
// they are stored, and round nothing more than they do with fixed scales.
#pragma once

#include "kernels/gpu/kernels/page_scales.h"
#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::cuda {

// Multiplies each column of a row by its entry of `scales`, which are aligned to 8 bytes.
template <int Keys>
__device__ __forceinline__ void ScaleColumns(Fragment<Keys>& fragment, int row,
                                             const float* scales) {
#pragma unroll
  for (int slot = 0; slot < fragment.kSlots; slot += 2) {
    const float2 pair = *reinterpret_cast<const float2*>(scales + ColumnOf(slot));
    fragment.at(row, slot) *= pair.x;
    fragment.at(row, slot + 1) *= pair.y;
  }
}

// The unit in which a row's output is summed. A probability times its value's scale must fit f16,
// so the unit follows the largest such product, as the softmax follows the largest score.
class OutputUnit {
 public:
  // Turns a row of probabilities into the factors of the values' codes. Takes the decay of earlier
  // probabilities, and returns that of the output.
  template <int Keys>
  __device__ __forceinline__ float Absorb(Fragment<Keys>& probabilities, int row,
                                          const float* scales, float decay) {
    ScaleColumns(probabilities, row, scales);
    const float earlier = value() * decay;
    largest_ = fmaxf(largest_ * decay, probabilities.RowMax(row));
    const float inverse = gpu::PowerOfTwo(largest_).inverse();
    probabilities.Scale(row, inverse);
    return earlier * inverse;
  }

  __device__ __forceinline__ float value() const { return gpu::PowerOfTwo(largest_).value(); }

 private:
  float largest_ = 1;  // A row's first decay is 0.
};

}  // namespace attnd::cuda
