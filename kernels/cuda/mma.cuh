// Warp-wide products of tiles in shared memory, on mma.sync.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/fragment.cuh"

namespace attnd::cuda {

// 64 rows of 256 bytes. The padding spreads the eight rows of an ldmatrix over all banks.
struct alignas(16) Tile {
  static constexpr int kRows = 64;
  static constexpr int kBytes = 256;
  char rows[kRows][kBytes + 16];
};

// One instruction covers 32 bytes of the summed dimension: 16 halves or 8 floats.
inline constexpr int kStepBytes = 32;

template <bool Transpose>
__device__ __forceinline__ void LoadMatrices(uint32_t (&r)[4], const void* row) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

#define ATTND_MMA(shape, type, c, a, b0, b1)                                 \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// What is left of a float after its leading tf32 part, which the tensor cores take by truncating.
__device__ __forceinline__ uint32_t Tf32Rest(uint32_t x) {
  return __float_as_uint(__uint_as_float(x) - __uint_as_float(x & 0xffffe000));
}

// c[0..3] += a b.
template <typename T>
__device__ __forceinline__ void Mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    ATTND_MMA("m16n8k16", "f16", c, a, b0, b1);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    ATTND_MMA("m16n8k16", "bf16", c, a, b0, b1);
  } else {
    // Three tf32 products give about 21 bits. Tensor cores truncate as they add, and that bias
    // would grow along a long sum, so each step is added to c by the ordinary units.
    const uint32_t a_rest[4] = {Tf32Rest(a[0]), Tf32Rest(a[1]), Tf32Rest(a[2]), Tf32Rest(a[3])};
    float step[4] = {};
    ATTND_MMA("m16n8k8", "tf32", step, a_rest, b0, b1);
    ATTND_MMA("m16n8k8", "tf32", step, a, Tf32Rest(b0), Tf32Rest(b1));
    ATTND_MMA("m16n8k8", "tf32", step, a, b0, b1);
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += step[i];
  }
}

#undef ATTND_MMA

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

// sums += weights values, for the kStepBytes of columns at `offset`.
template <typename T>
__device__ __forceinline__ void WeighValues(float* sums, const Scores& weights, const Tile& values,
                                            int offset) {
  const int lane = LaneIndex();
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int key = 0; key < Tile::kRows; key += 16) {
      const float* w = &weights.values[key / 2];
      const uint32_t a[4] = {Pack<T>(w[0], w[1]), Pack<T>(w[2], w[3]), Pack<T>(w[4], w[5]),
                             Pack<T>(w[6], w[7])};
      uint32_t b[4];
      LoadMatrices<true>(b, &values.rows[key + lane % 16][offset + lane / 16 * 16]);
      Mma<T>(sums, a, b[0], b[1]);
      Mma<T>(sums + 4, a, b[2], b[3]);
    }
  } else {
    // A thread holds the weights of keys 2t and 2t + 1, where the instruction expects t and t + 4.
    // The order of a sum is free, so the values are read to match.
#pragma unroll
    for (int key = 0; key < Tile::kRows; key += 8) {
      const float* w = &weights.values[key / 2];
      const uint32_t a[4] = {__float_as_uint(w[0]), __float_as_uint(w[2]), __float_as_uint(w[1]),
                             __float_as_uint(w[3])};
      const auto value = [&](int row) {
        return reinterpret_cast<const uint32_t*>(&values.rows[row][offset])[lane / 4];
      };
      Mma<T>(sums, a, value(key + lane % 4 * 2), value(key + lane % 4 * 2 + 1));
    }
  }
}

// output = output * decay + weights values, over the first `bytes` of each value.
template <typename T>
__device__ __forceinline__ void AddValues(Output<T>& output, const float (&decay)[2],
                                          const Scores& weights, const Tile& values, int bytes) {
  constexpr int kSums = kStepBytes / sizeof(T) / 2;
#pragma unroll
  for (int step = 0; step < Tile::kBytes / kStepBytes; ++step) {
    if (step * kStepBytes >= bytes) break;
    float sums[kSums] = {};
    WeighValues<T>(sums, weights, values, step * kStepBytes);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      float& total = output.values[step * kSums + i];
      total = fmaf(total, decay[i / 2 % 2], sums[i]);
    }
  }
}

}  // namespace attnd::cuda
