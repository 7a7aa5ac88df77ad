// A warp's two products in decode: 16 rows by 16 keys, on mma.sync.
//
// One-byte elements are widened in registers. ldmatrix then gives a thread four neighbouring
// elements where the instruction expects two pairs that lie apart. The order of a sum is free, so Q
// is read to match, and the output's columns come out permuted within each 16.
#pragma once

#include "kernels/cuda/decode_ring.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/quantized.cuh"

namespace attnd::cuda::decode {

inline constexpr int kStepKeys = 16;
using StepScores = Fragment<kStepKeys>;

template <typename S>
using QueryTile = Swizzled<kRows, S::kDim * 2>;

template <typename S>
class Queries {
 public:
  __device__ __forceinline__ Queries(QueryTile<S>& tile, int first_row, DType dtype) {
    const int lane = LaneIndex();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (S::kQuantized) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const uint4* chunk = tile.At(first_row + RowOf(row), 2 * step + lane % 4 / 2);
          const uint2 four = reinterpret_cast<const uint2*>(chunk)[lane % 2];
          steps_[step][row] = four.x;
          steps_[step][row + 2] = four.y;
        }
      } else {
        LoadMatrices<false>(steps_[step], tile.At(first_row + lane % 16, 2 * step + lane / 16));
      }
    }
    if (S::kQuantized && dtype == DType::kBF16) {
#pragma unroll
      for (int row = 0; row < 2; ++row) MoveToF16(row);
    }
  }

  // What a row's products must be multiplied by.
  __device__ __forceinline__ float factor(int row) const { return factors_[row]; }

  __device__ __forceinline__ StepScores Dot(Stage<S>& stage, int first_key) const {
    using T = typename S::T;
    const int lane = LaneIndex();
    StepScores scores = {};
#pragma unroll
    for (int chunk = 0; chunk < S::kRowBytes / 16; chunk += 2) {
      uint32_t b[4];
      LoadMatrices<false>(
          b, stage.keys.At(first_key + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* sums = &scores.values[4 * half];
        if constexpr (S::kQuantized) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const uint2 wide = WidenToF16<S::kStored, false>(b[2 * half + i]);
            Mma<T>(sums, steps_[chunk + i], wide.x, wide.y);
          }
        } else {
          Mma<T>(sums, steps_[chunk / 2], b[2 * half], b[2 * half + 1]);
        }
      }
    }
    return scores;
  }

 private:
  static constexpr int kSteps = S::kDim / 16;

  // A power of two puts the row's largest element at the top of f16's range. Every bf16 element
  // within 2^31 of it is then exact.
  __device__ __forceinline__ void MoveToF16(int row) {
    const auto low = [](uint32_t pair) { return __uint_as_float(pair << 16); };
    const auto high = [](uint32_t pair) { return __uint_as_float(pair & 0xffff0000); };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const uint32_t pair = steps_[i / 2][row + i % 2 * 2];
      largest = fmaxf(largest, fmaxf(fabsf(low(pair)), fabsf(high(pair))));
    }
    const int exponent = max((__float_as_int(QuadMax(largest)) >> 23) - 127 - 14, -100);
    const float factor = __int_as_float((127 - exponent) << 23);
    factors_[row] = __int_as_float((127 + exponent) << 23);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      uint32_t& pair = steps_[i / 2][row + i % 2 * 2];
      pair = Pack<__half>(low(pair) * factor, high(pair) * factor);
    }
  }

  uint32_t steps_[kSteps][4];
  float factors_[2] = {1, 1};
};

// The column of the output that a thread's `slot`-th element of a row holds.
template <typename S>
__device__ __forceinline__ int OutputColumn(int slot) {
  if (!S::kQuantized) return ColumnOf(slot);
  return slot / 4 * 16 + LaneIndex() % 4 * 4 + slot % 2 * 2 + slot / 2 % 2;
}

// output = output * decay + weights values. Tensor cores truncate as they add, so each step's sums
// start from zero.
template <typename S>
__device__ __forceinline__ void Accumulate(Fragment<S::kDim>& output, const float (&decay)[2],
                                           const StepScores& weights, Stage<S>& stage,
                                           int first_key) {
  using T = typename S::T;
  const int lane = LaneIndex();
  const float* w = weights.values;
  const uint32_t a[4] = {Pack<T>(w[0], w[1]), Pack<T>(w[2], w[3]), Pack<T>(w[4], w[5]),
                         Pack<T>(w[6], w[7])};
  const auto add = [&](int group, uint32_t b0, uint32_t b1) {
    float sums[4] = {};
    Mma<T>(sums, a, b0, b1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      output.values[4 * group + i] = fmaf(output.values[4 * group + i], decay[i / 2], sums[i]);
    }
  };
#pragma unroll
  for (int first = 0; first < S::kRowBytes / 16; first += 2) {
    uint32_t b[4];
    LoadMatrices<true>(b, stage.values.At(first_key + lane % 16, first + lane / 16));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (S::kQuantized) {
        const uint2 early = WidenToF16<S::kStored, true>(b[2 * i]);
        const uint2 late = WidenToF16<S::kStored, true>(b[2 * i + 1]);
        add(2 * (first + i), early.x, late.x);
        add(2 * (first + i) + 1, early.y, late.y);
      } else {
        add(first + i, b[2 * i], b[2 * i + 1]);
      }
    }
  }
}

}  // namespace attnd::cuda::decode
