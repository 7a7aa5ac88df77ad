// The warp-wide product mma.sync, and the loads that feed it from shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/nvidia/common/ptx/fragment.cuh"

namespace attnd::cuda {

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

// c[0..3] += p v in f32, over the eight keys of a thread's four probabilities. value(key) gives the
// bits of the thread's column, lane / 4. A thread holds keys 2t and 2t + 1, where the instruction
// expects t and t + 4. The order of a sum is free, so the values are read to match.
template <typename Value>
__device__ __forceinline__ void MmaOfProbabilities(float* c, const float* p, Value value) {
  const uint32_t a[4] = {__float_as_uint(p[0]), __float_as_uint(p[2]), __float_as_uint(p[1]),
                         __float_as_uint(p[3])};
  Mma<float>(c, a, value(ColumnOf(0)), value(ColumnOf(1)));
}

#undef ATTND_MMA

}  // namespace attnd::cuda
