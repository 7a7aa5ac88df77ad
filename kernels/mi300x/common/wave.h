// The instructions of a gfx942 wave that the kernels are written in.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hip/hip_runtime.h>

// A checker may define these to see a workgroup's LDS, and each Load and Store.
#ifndef ATTND_WATCH_LDS
#define ATTND_WATCH_LDS(memory)
#define ATTND_WATCH_ACCESS(address, bytes, is_store)
#endif

#define ATTND_DEVICE __device__ __forceinline__

namespace attnd::mi300x {

inline constexpr int kLanes = 64;
inline constexpr int kWaves = 4;  // One for each SIMD of a compute unit.
inline constexpr int kThreads = kWaves * kLanes;

// 16 bytes of any type: the widest load, and the unit of every LDS layout.
using Chunk = uint32_t __attribute__((vector_size(16)));
using HalfChunk = uint32_t __attribute__((vector_size(8)));
using Floats = float __attribute__((vector_size(16)));

template <typename T>
inline constexpr int kInChunk = sizeof(Chunk) / sizeof(T);

template <typename To, typename From>
ATTND_DEVICE To BitCast(const From& from) {
  return __builtin_bit_cast(To, from);
}

// Static, so that the code object says how much a kernel takes.
template <typename Memory>
ATTND_DEVICE Memory& Lds() {
  __shared__ Memory memory;
  ATTND_WATCH_LDS(memory);
  return memory;
}

// Loads from global memory or LDS. The address is a multiple of T's size.
template <typename T>
ATTND_DEVICE T Load(const void* address) {
  ATTND_WATCH_ACCESS(address, sizeof(T), false);
  return *static_cast<const T*>(address);
}

template <typename T>
ATTND_DEVICE void Store(void* address, T value) {
  ATTND_WATCH_ACCESS(address, sizeof(T), true);
  *static_cast<T*>(address) = value;
}

ATTND_DEVICE float Exp2(float x) { return __builtin_amdgcn_exp2f(x); }

// Byte i of the result is byte number (selector's byte i) of the eight in `high` and `low`.
ATTND_DEVICE uint32_t PickBytes(uint32_t high, uint32_t low, uint32_t selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}

// Returns `value`, but the compiler cannot tell. What is computed from the result is then computed
// here, and does not hold registers through a loop that comes before or around this.
ATTND_DEVICE int Afresh(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

// The compiler moves no instruction across this.
ATTND_DEVICE void KeepOrder() { __builtin_amdgcn_sched_barrier(0); }

// Waits for every load from global memory. Loads and stores share one counter, so without this each
// conditional store that might need a load would also wait for the store before it.
ATTND_DEVICE void AwaitLoads() { __builtin_amdgcn_s_waitcnt(0x0f70); }

// A matrix instruction sees the wave as four groups of 16 lanes.
ATTND_DEVICE int Group() { return threadIdx.x % kLanes / 16; }
ATTND_DEVICE int LaneInGroup() { return threadIdx.x % 16; }

// Every lane of a wave must reach the functions below together.

// Moves a value that all lanes have in common to a scalar register.
ATTND_DEVICE int Uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }
ATTND_DEVICE int WaveIndex() { return Uniform(threadIdx.x / kLanes); }
ATTND_DEVICE bool AnyLane(bool holds) { return __builtin_amdgcn_ballot_w64(holds) != 0; }

// The value of the lane whose number is this one's xor `mask`.
ATTND_DEVICE float Exchange(float value, int mask) {
  const int lane = (threadIdx.x % kLanes) ^ mask;
  return BitCast<float>(__builtin_amdgcn_ds_bpermute(4 * lane, BitCast<int>(value)));
}

// The value of lane `Index` among each four neighbours.
template <int Index, typename T>
ATTND_DEVICE T FromQuadLane(T value) {
  if constexpr (sizeof(T) == 8) {
    const auto words = BitCast<HalfChunk>(value);
    return BitCast<T>(HalfChunk{FromQuadLane<Index, uint32_t>(words[0]),
                                FromQuadLane<Index, uint32_t>(words[1])});
  } else {
    return BitCast<T>(__builtin_amdgcn_mov_dpp(BitCast<int>(value), Index * 0x55, 0xf, 0xf, true));
  }
}

}  // namespace attnd::mi300x
