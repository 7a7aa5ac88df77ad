// Adds Arguments::bias to a row of scores.
#pragma once

#include "kernels/api/rules/bias.h"
#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::cuda {

// `first` is the row's BiasRowOf, and key_of(slot) is one of the sequence's keys. `is_f16` is of q.
template <int Keys, typename KeyOf>
__device__ __forceinline__ void AddBias(const Arguments& arguments, bool is_f16, int64_t first,
                                        Fragment<Keys>& scores, int row, KeyOf key_of) {
  const auto add = [&](const auto* bias, auto widen) {
    const uint32_t stride = arguments.bias_shape.key_stride;
#pragma unroll
    for (int slot = 0; slot < scores.kSlots; ++slot) {
      const float own = widen(__ldg(bias + first + key_of(slot) * stride));
      scores.at(row, slot) = Biased(scores.at(row, slot), own);
    }
  };
  if (arguments.bias_shape.dtype == DType::kF32) {
    return add(static_cast<const float*>(arguments.bias), [](float bias) { return bias; });
  }
  add(static_cast<const uint16_t*>(arguments.bias), [&](uint16_t bits) {
    return is_f16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(uint32_t{bits} << 16);
  });
}

}  // namespace attnd::cuda
