// A warp's two products in decode: 16 rows by 8 to 32 keys, on mma.sync.
//
// One-byte elements are widened in registers. ldmatrix then gives a thread four neighbouring
// elements where the instruction expects two pairs that lie apart. The order of a sum is free, so Q
// is read to match, and the output's columns come out permuted within each 16.
#pragma once

#include "kernels/nvidia/ampere/decode_ring.cuh"
#include "kernels/nvidia/common/ptx/mma.cuh"
#include "kernels/nvidia/common/ptx/quantized.cuh"

namespace attnd::cuda::decode {

template <typename S>
using QueryTile = Swizzled<kRows, S::kQueryBytes>;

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
      RowsToF16 converter;
#pragma unroll
      for (const auto& step : steps_) converter.Measure(step);
#pragma unroll
      for (int row = 0; row < 2; ++row) factors_[row] = converter.Settle(row);
#pragma unroll
      for (auto& step : steps_) converter.Convert(step);
    }
  }

  // What a row's products must be multiplied by.
  __device__ __forceinline__ float factor(int row) const { return factors_[row]; }

  template <int Keys>
  __device__ __forceinline__ Fragment<Keys> Dot(Stage<S>& stage, int first_key) const {
    const int lane = LaneIndex();
    // A load takes two chunks of 16 keys, or four of 8.
    constexpr int kChunks = Keys == 8 ? 4 : 2;
    Fragment<Keys> scores = {};
#pragma unroll
    for (int chunk = 0; chunk < S::kRowBytes / 16; chunk += kChunks) {
#pragma unroll
      for (int key = 0; key < Keys; key += 16) {
        uint32_t b[4];
        LoadMatrices<false>(b, stage.keys.At(first_key + key + lane / (8 * kChunks) * 8 + lane % 8,
                                             chunk + lane / 8 % kChunks));
        Add(&scores.values[key / 2], chunk, b[0], b[1]);
        Add(&scores.values[Keys == 8 ? 0 : key / 2 + 4], chunk + kChunks - 2, b[2], b[3]);
      }
    }
    return scores;
  }

 private:
  static constexpr int kSteps = S::kQueryBytes / kStepBytes;

  // Two chunks of eight keys.
  __device__ __forceinline__ void Add(float* sums, int chunk, uint32_t first,
                                      uint32_t second) const {
    using T = typename S::T;
    if constexpr (S::kQuantized) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 wide = WidenToF16<S::kStored, false>(i == 0 ? first : second);
        Mma<T>(sums, steps_[chunk + i], wide.x, wide.y);
      }
    } else {
      Mma<T>(sums, steps_[chunk / 2], first, second);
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

// sums += probabilities · values, in two chunks of the values.
template <typename S, int Keys>
__device__ __forceinline__ void AddChunks(float* sums, const Fragment<Keys>& probabilities,
                                          Stage<S>& stage, int first_key, int chunk) {
  using T = typename S::T;
  const int lane = LaneIndex();
  if constexpr (S::kStored == DType::kF32) {
#pragma unroll
    for (int key = 0; key < Keys; key += 8) {
      MmaOfProbabilities(sums, &probabilities.values[key / 2], [&](int row) {
        const uint4* four = stage.values.At(first_key + key + row, chunk + lane / 16);
        return reinterpret_cast<const uint32_t*>(four)[lane / 4 % 4];
      });
    }
  } else {
#pragma unroll
    for (int key = 0; key < Keys; key += 16) {
      const float* p = &probabilities.values[key / 2];
      const uint32_t a[4] = {Pack<T>(p[0], p[1]), Pack<T>(p[2], p[3]), Pack<T>(p[4], p[5]),
                             Pack<T>(p[6], p[7])};
      uint32_t b[4];
      LoadMatrices<true>(b, stage.values.At(first_key + key + lane % 16, chunk + lane / 16));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (S::kQuantized) {
          const uint2 early = WidenToF16<S::kStored, true>(b[2 * i]);
          const uint2 late = WidenToF16<S::kStored, true>(b[2 * i + 1]);
          Mma<T>(&sums[8 * i], a, early.x, late.x);
          Mma<T>(&sums[8 * i + 4], a, early.y, late.y);
        } else {
          Mma<T>(&sums[4 * i], a, b[2 * i], b[2 * i + 1]);
        }
      }
    }
  }
}

// output = output * decay + probabilities · values, in a thread's first `Rows` rows. Tensor cores
// truncate as they add, so each step's sums start from zero.
template <typename S, int Rows, int Keys>
__device__ __forceinline__ void Accumulate(Fragment<S::kDim>& output, const float (&decay)[2],
                                           const Fragment<Keys>& probabilities, Stage<S>& stage,
                                           int first_key) {
  constexpr int kSums = 16 / S::kElementBytes;  // For two chunks.
#pragma unroll
  for (int chunk = 0; chunk < S::kRowBytes / 16; chunk += 2) {
    float sums[kSums] = {};
    AddChunks(sums, probabilities, stage, first_key, chunk);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      float& total = output.values[chunk / 2 * kSums + i];
      if (i / 2 % 2 < Rows) total = fmaf(total, decay[i / 2 % 2], sums[i]);
    }
  }
}

}  // namespace attnd::cuda::decode
