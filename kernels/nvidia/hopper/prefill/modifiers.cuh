// Scale, softcap, ALiBi and bias for the prefill kernel.
#pragma once

#include "kernels/nvidia/common/bias.cuh"
#include "kernels/nvidia/common/ptx/copies.cuh"
#include "kernels/nvidia/common/ptx/tanh.cuh"
#include "kernels/nvidia/hopper/prefill/warp_rows.cuh"
#include "kernels/nvidia/hopper/softmax/online_softmax.cuh"

namespace attnd::hopper {

// Adds a row of bias that starts at `from`, which is aligned to two elements.
template <typename Element, int Keys>
__device__ __forceinline__ void AddPairs(const Element* from, cuda::Fragment<Keys>& scores,
                                         int row) {
  struct alignas(2 * sizeof(Element)) Pair {
    Element elements[2];
  };
#pragma unroll
  for (int slot = 0; slot < scores.kSlots; slot += 2) {
    const Pair pair = *reinterpret_cast<const Pair*>(from + cuda::ColumnOf(slot));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float& score = scores.at(row, slot + i);
      score = Biased(score, static_cast<float>(pair.elements[i]));
    }
  }
}

// L1 looks up a line for each of a warp's rows in every load, which is the limit. So where it can,
// a load takes two elements.
template <typename S, int Keys>
__device__ __forceinline__ void AddBias(const WarpRows<S>& rows, int32_t key,
                                        cuda::Fragment<Keys>& scores) {
  using T = typename S::T;
  const cuda::Arguments& arguments = rows.arguments;
  const Bias& bias = arguments.bias_shape;
  const Job& job = rows.job();
  const int32_t end = cuda::Uniform(job.item.keys.end);
  if (key >= end) return;
  int64_t first[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    first[row] = BiasRowOf(bias, job.sequence, arguments.layout.page_size > 0, job.item.sequence,
                           rows.HeadOf(row), rows.QueryOf(row));
  }
  // A quad covers the lines of its rows' next tile.
  if (const int32_t next = key + Keys + cuda::LaneIndex() % 4 * (Keys / 4); next < end) {
    const int bytes = bias.dtype == DType::kF32 ? sizeof(float) : sizeof(T);
#pragma unroll
    for (const int64_t own : first) {
      cuda::Prefetch(static_cast<const char*>(arguments.bias) +
                     (own + next * bias.key_stride) * bytes);
    }
  }
  const bool in_pairs =
      bias.key_stride == 1 && key + Keys <= end && ((first[0] + key) | (first[1] + key)) % 2 == 0;
  if (!__all_sync(cuda::kWholeWarp, in_pairs)) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      cuda::AddBias(arguments, std::is_same_v<T, __half>, first[row], scores, row,
                    [&](int slot) { return min(key + cuda::ColumnOf(slot), end - 1); });
    }
    return;
  }
  const auto add = [&](const auto* elements) {
#pragma unroll
    for (int row = 0; row < 2; ++row) AddPairs(elements + first[row] + key, scores, row);
  };
  bias.dtype == DType::kF32 ? add(static_cast<const float*>(arguments.bias))
                            : add(static_cast<const T*>(arguments.bias));
}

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
  if constexpr (S::kBiased) AddBias(rows, key, scores);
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
  if (!S::kBiased && cap.usable()) {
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
