// The accumulator layout that mma.sync and wgmma share, and what softmax does to it.
//
// A warp holds 16 rows. A thread holds two of them, lane / 4 and lane / 4 + 8, and of every 8
// columns the pair that starts at 2 (lane % 4). The four threads that share rows are a quad.
#pragma once

#include <cstdint>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/api/rules/softmax.h"
#include "kernels/api/visibility.h"

namespace attnd::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffff;
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

__device__ __forceinline__ int LaneIndex() { return threadIdx.x % 32; }

// Tells the compiler that `value` is the same across the warp. Branches on it then need no
// reconvergence, and what is derived from it can live in uniform registers.
__device__ __forceinline__ int32_t Uniform(int32_t value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float QuadMax(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

__device__ __forceinline__ float QuadSum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

// Rounds two floats to a 16-bit type, in one register.
template <typename T>
__device__ __forceinline__ uint32_t Pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The row, among its warp's 16, of a thread's row 0 or 1.
__device__ __forceinline__ int RowOf(int row) { return LaneIndex() / 4 + 8 * row; }

// The column of a thread's `slot`-th element in a row.
__device__ __forceinline__ int ColumnOf(int slot) {
  return slot / 2 * 8 + LaneIndex() % 4 * 2 + slot % 2;
}

template <int Columns>
struct Fragment {
  static constexpr int kSlots = Columns / 4;  // A thread's elements in each of its rows.
  float values[2 * kSlots];

  __device__ __forceinline__ float& at(int row, int slot) {
    return values[slot / 2 * 4 + row * 2 + slot % 2];
  }

  __device__ __forceinline__ float RowMax(int row) {
    float even = at(row, 0);
    float odd = at(row, 1);
#pragma unroll
    for (int slot = 2; slot < kSlots; slot += 2) {
      even = fmaxf(even, at(row, slot));
      odd = fmaxf(odd, at(row, slot + 1));
    }
    return QuadMax(fmaxf(even, odd));
  }

  __device__ __forceinline__ void Scale(int row, float factor) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) at(row, slot) *= factor;
  }

  // Hides the keys of the tile at `first_key` that `query` does not see. `keys` are those that it
  // sees by position.
  __device__ __forceinline__ void Hide(int row, int32_t first_key, KeyRange keys,
                                       const Sequence& sequence, const uint8_t* masks,
                                       int32_t query) {
    uint32_t visible = SlotsIn(keys, first_key);
    if (sequence.mask_keys > 0) {
#pragma unroll 1
      for (int slot = 0; slot < kSlots; ++slot) {
        const uint32_t bit = 1u << slot;
        if ((visible & bit) && MaskHides(sequence, masks, query, first_key + ColumnOf(slot))) {
          visible &= ~bit;
        }
      }
    }
    Keep(row, visible);
  }

  // A bit for each of this thread's slots that holds one of `keys`, in the tile at `first_key`.
  static __device__ __forceinline__ uint32_t SlotsIn(KeyRange keys, int32_t first_key) {
    return SlotsBefore(keys.end - first_key) & ~SlotsBefore(keys.begin - first_key);
  }

  // Hides the slots that have no bit in `visible`.
  __device__ __forceinline__ void Keep(int row, uint32_t visible) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!(visible & (1u << slot))) at(row, slot) = kNoScore;
    }
  }

 private:
  // A bit for each of this thread's slots that lies left of `column`.
  static __device__ __forceinline__ uint32_t SlotsBefore(int column) {
    static_assert(kSlots <= 32, "a row's slots must fit one word of bits");
    column = Clamp(column, 0, Columns);
    const int count = column / 8 * 2 + Clamp(column % 8 - LaneIndex() % 4 * 2, 0, 2);
    return __funnelshift_lc(0xffffffff, 0, count);
  }
};

// Writes a row of a fragment times `factor`, as far as `columns`, which is a multiple of 4. Two
// threads trade halves first, so that a quad fills whole sectors. The whole warp calls this.
template <typename T, int Columns>
__device__ __forceinline__ void StoreRow(T* to, int columns, Fragment<Columns>& fragment, int row,
                                         float factor) {
  const bool odd = LaneIndex() % 2 == 1;
  const int own = LaneIndex() % 4 / 2 * 4 + (odd ? 8 : 0);
#pragma unroll
  for (int first = 0; first < Columns; first += 16) {
    const auto pair = [&](int slot) {
      return Pack<T>(fragment.at(row, slot) * factor, fragment.at(row, slot + 1) * factor);
    };
    const uint32_t left = pair(first / 4);
    const uint32_t right = pair(first / 4 + 2);
    const uint32_t traded = __shfl_xor_sync(kWholeWarp, odd ? left : right, 1);
    if (first + own < columns) {
      *reinterpret_cast<uint2*>(to + first + own) = {odd ? traded : left, odd ? right : traded};
    }
  }
}

}  // namespace attnd::cuda
