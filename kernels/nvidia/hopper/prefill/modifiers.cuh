// Scale, softcap and ALiBi for the prefill kernel.
#pragma once

#include "kernels/nvidia/common/ptx/tanh.cuh"
#include "kernels/nvidia/hopper/prefill/warp_rows.cuh"
#include "kernels/nvidia/hopper/softmax/online_softmax.cuh"

namespace attnd::hopper {

// Turns q.k into scores, and keeps hidden scores hidden. The tile starts at `key`.
template <typename S, int Keys>
__device__ __forceinline__ void ModifyScores(const WarpRows<S>& rows, int32_t key,
                                             cuda::Fragment<Keys>& scores) {
  const cuda::Arguments& arguments = rows.arguments;
  const float scale = rows.job().scale;
#pragma unroll
  for (int row = 0; row < 2; ++row) scores.Scale(row, scale);
  if (arguments.softcap != 0) {
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      const float capped = arguments.softcap * cuda::Tanh(scores.values[i] / arguments.softcap);
      if (scores.values[i] != kNoScore) scores.values[i] = capped;
    }
  }
  if (!arguments.alibi_slopes) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float slope = rows.OfHead(arguments.alibi_slopes, row);
    const auto first = static_cast<float>(key + cuda::ColumnOf(0) - rows.OriginOf(row).key);
#pragma unroll
    for (int slot = 0; slot < Keys / 4; ++slot) {
      scores.at(row, slot) -= slope * fabsf(first + (slot / 2 * 8 + slot % 2));
    }
  }
}

// `softmax` has a scale of 1.
template <typename S, int Keys>
__device__ __forceinline__ void AbsorbModified(const WarpRows<S>& rows, int32_t key,
                                               cuda::Fragment<Keys>& scores,
                                               OnlineSoftmax<typename S::T>& softmax) {
  const PolynomialSoftcap cap = rows.job().cap;
  if (cap.usable()) {
    float dots[2];
    RowMaxima(scores).Find(dots);
    const float tops[2] = {cap.ScoreOf(dots[0]), cap.ScoreOf(dots[1])};
    const bool serves =
        cap.Serves(tops[0], softmax.reference(0)) & cap.Serves(tops[1], softmax.reference(1));
    if (__all_sync(cuda::kWholeWarp, serves)) return softmax.Absorb(scores, tops, cap);
  }
  ModifyScores(rows, key, scores);
  softmax.Absorb(scores);
}

}  // namespace attnd::hopper
