// Stands in for HIP's header of this name and for the compiler's gfx942 builtins, so that a host
// compiler takes the kernels as they are. Operands that the models do not cover must be as here.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>

#include "tests/harness/controls.h"
#include "tests/harness/hip/hip_runtime_api.h"
#include "tests/harness/hip/hip_vector_types.h"
#include "tests/harness/workgroup.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() ::attnd::harness::AwaitWorkgroup(__FILE__, __LINE__)
#define threadIdx ::attnd::harness::running.thread
#define blockIdx ::attnd::harness::running.block
#define gridDim ::attnd::harness::running.blocks

#define ATTND_WATCH_LDS(memory) ::attnd::harness::WatchLds(&(memory), sizeof(memory))
#define ATTND_WATCH_ACCESS ::attnd::harness::WatchAccess

template <typename... Parameters, typename... Given>
void hipLaunchKernelGGL(void (*kernel)(Parameters...), dim3 blocks, dim3 threads,
                        int dynamic_lds_bytes, hipStream_t stream, const Given&... given) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "HIP's limit on a kernel's arguments");
  if (dynamic_lds_bytes != 0) std::abort();
  attnd::harness::Launch(blocks.x, threads.x, stream, [=] { kernel(given...); });
}

// A workgroup's threads change only at barriers and at instructions across a wave.
inline void atomicOr(uint32_t* word, uint32_t bits) { *word |= bits; }
inline void atomicAnd(uint32_t* word, uint32_t bits) { *word &= bits; }
inline void atomicAdd(uint32_t* word, uint32_t value) { *word += value; }
inline void atomicMax(uint32_t* word, uint32_t value) { *word = value > *word ? value : *word; }
inline int __popc(uint32_t word) { return std::popcount(word); }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }

namespace attnd::harness {

template <typename T>
inline Float4 ExecuteMfma(Instruction instruction, T a, T b, Float4 c, int modifiers) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  if (modifiers != 0) std::abort();
  running.registers.in.c[OwnLane()] = c;
  Execute(instruction, std::bit_cast<Bits>(a), std::bit_cast<Bits>(b));
  return running.registers.out.d[OwnLane()];
}

inline uint64_t ExecuteAcross(Instruction instruction, uint32_t value, int lane = 0) {
  Execute(instruction, value, lane);
  return running.registers.out.value[OwnLane()];
}

}  // namespace attnd::harness

#define ATTND_MFMA(name, Operand, kind)                                                        \
  inline attnd::harness::Float4 name(Operand a, Operand b, attnd::harness::Float4 c, int cbsz, \
                                     int abid, int blgp) {                                     \
    return ExecuteMfma(attnd::harness::Instruction::kind, a, b, c, cbsz | abid | blgp);        \
  }
ATTND_MFMA(__builtin_amdgcn_mfma_f32_16x16x16f16, _Float16 __attribute__((vector_size(8))),
           kMfmaF16)
ATTND_MFMA(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k, int16_t __attribute__((vector_size(8))),
           kMfmaBf16)
ATTND_MFMA(__builtin_amdgcn_mfma_f32_16x16x4f32, float, kMfmaF32)
#undef ATTND_MFMA

inline int __builtin_amdgcn_readfirstlane(int value) {
  return ExecuteAcross(attnd::harness::Instruction::kFirstLane, value);
}

inline uint64_t __builtin_amdgcn_ballot_w64(bool holds) {
  return ExecuteAcross(attnd::harness::Instruction::kBallot, holds);
}

inline int __builtin_amdgcn_ds_bpermute(int byte_address, int value) {
  return ExecuteAcross(attnd::harness::Instruction::kPermute, value, byte_address / 4);
}

// Controls up to 0xff are quad_perm: two bits for each of four neighbours name its source.
inline int __builtin_amdgcn_mov_dpp(int value, int control, int rows, int banks, bool) {
  if (control > 0xff || rows != 0xf || banks != 0xf) std::abort();
  const int lane = attnd::harness::OwnLane();
  return __builtin_amdgcn_ds_bpermute(4 * (lane / 4 * 4 + (control >> lane % 4 * 2) % 4), value);
}

// Selectors from 8 on give constants and signs.
inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selector) {
  if ((selector & 0xf8f8f8f8) != 0) std::abort();
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto pick = [&](int at) { return (bytes >> 8 * (selector >> at & 7) & 0xff) << at; };
  return pick(0) | pick(8) | pick(16) | pick(24);
}

inline void __builtin_amdgcn_sched_barrier(int /*mask*/) {}
inline void __builtin_amdgcn_s_waitcnt(int /*counts*/) {}

// v_exp_f32 gives no subnormal results.
inline float __builtin_amdgcn_exp2f(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float __builtin_amdgcn_rcpf(float x) { return 1 / x; }

// Only the low four bits of XCC_ID, which is register 20.
inline uint32_t __builtin_amdgcn_s_getreg(int field) {
  if (field != (20 | 3 << 11)) std::abort();
  return blockIdx.x * attnd::harness::controls.xcd_step % attnd::harness::controls.xcds;
}
