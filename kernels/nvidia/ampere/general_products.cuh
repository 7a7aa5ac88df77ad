// A warp's two products in the general kernel: 16 rows by 64 keys, from tiles in shared memory.
#pragma once

#include <cstdint>

#include "kernels/nvidia/common/ptx/mma.cuh"

namespace attnd::cuda {

// 64 rows of 256 bytes. The padding spreads the eight rows of an ldmatrix over all banks.
struct alignas(16) Tile {
  static constexpr int kRows = 64;
  static constexpr int kBytes = 256;
  char rows[kRows][kBytes + 16];
};

using Scores = Fragment<Tile::kRows>;
template <typename T>
using Output = Fragment<Tile::kBytes / sizeof(T)>;

// scores += queries[first_row, +16) keys^T, over the first `bytes` of each row.
template <typename T>
__device__ __forceinline__ void AddScores(Scores& scores, const Tile& queries, int first_row,
                                          const Tile& keys, int bytes) {
  const int lane = LaneIndex();
  for (int offset = 0; offset < bytes; offset += kStepBytes) {
    uint32_t a[4];
    LoadMatrices<false>(a, &queries.rows[first_row + lane % 16][offset + lane / 16 * 16]);
#pragma unroll
    for (int key = 0; key < Tile::kRows; key += 16) {
      uint32_t b[4];
      LoadMatrices<false>(b,
                          &keys.rows[key + lane / 16 * 8 + lane % 8][offset + lane / 8 % 2 * 16]);
      Mma<T>(&scores.values[key / 2], a, b[0], b[1]);
      Mma<T>(&scores.values[key / 2 + 4], a, b[2], b[3]);
    }
  }
}

// sums += probabilities · values, for the kStepBytes of columns at `offset`.
template <typename T>
__device__ __forceinline__ void AddValueColumns(float* sums, const Scores& probabilities,
                                                const Tile& values, int offset) {
  const int lane = LaneIndex();
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int key = 0; key < Tile::kRows; key += 16) {
      const float* p = &probabilities.values[key / 2];
      const uint32_t a[4] = {Pack<T>(p[0], p[1]), Pack<T>(p[2], p[3]), Pack<T>(p[4], p[5]),
                             Pack<T>(p[6], p[7])};
      uint32_t b[4];
      LoadMatrices<true>(b, &values.rows[key + lane % 16][offset + lane / 16 * 16]);
      Mma<T>(sums, a, b[0], b[1]);
      Mma<T>(sums + 4, a, b[2], b[3]);
    }
  } else {
#pragma unroll
    for (int key = 0; key < Tile::kRows; key += 8) {
      MmaOfProbabilities(sums, &probabilities.values[key / 2], [&](int row) {
        return reinterpret_cast<const uint32_t*>(&values.rows[key + row][offset])[lane / 4];
      });
    }
  }
}

// output = output * decay + probabilities · values, over the first `bytes` of each value.
template <typename T>
__device__ __forceinline__ void AddValues(Output<T>& output, const float (&decay)[2],
                                          const Scores& probabilities, const Tile& values,
                                          int bytes) {
  constexpr int kSums = kStepBytes / sizeof(T) / 2;
#pragma unroll
  for (int step = 0; step < Tile::kBytes / kStepBytes; ++step) {
    if (step * kStepBytes >= bytes) break;
    float sums[kSums] = {};
    AddValueColumns<T>(sums, probabilities, values, step * kStepBytes);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      float& total = output.values[step * kSums + i];
      total = fmaf(total, decay[i / 2 % 2], sums[i]);
    }
  }
}

}  // namespace attnd::cuda
