// AMD's side of kernels/gpu/kernels/portable.cuh.
#pragma once

#include "kernels/mi300x/common/elements.h"

#ifndef __grid_constant__
#define __grid_constant__
#endif

namespace attnd::gpu {

using mi300x::BFloat;
using mi300x::Half;
using mi300x::Quantize;

ATTND_DEVICE float Dequantize(DType type, uint8_t code) {
  return (type == DType::kFp8 ? mi300x::WidenFp8(code) : mi300x::WidenInt8(code))[0];
}

inline constexpr int kWarpLanes = mi300x::kLanes;

ATTND_DEVICE uint32_t FromLane(uint32_t word, int lane) {
  return __builtin_amdgcn_ds_bpermute(4 * lane, static_cast<int>(word));
}

ATTND_DEVICE uint32_t SumOfLanes(uint32_t word) {
  const int lane = threadIdx.x % kWarpLanes;
#pragma unroll
  for (int step = 1; step < kWarpLanes; step *= 2) word += FromLane(word, lane ^ step);
  return word;
}

// A stream's kernels do not overlap.
ATTND_DEVICE void LetNextStart() {}
ATTND_DEVICE void AwaitPrevious() {}

template <auto Kernel, typename... Parameters>
hipError_t LaunchInTurn(uint32_t blocks, int threads, hipStream_t stream,
                        const Parameters&... parameters) {
  // An earlier call's error may still be the thread's last.
  static_cast<void>(hipGetLastError());
  hipLaunchKernelGGL(Kernel, dim3(blocks), dim3(threads), 0, stream, parameters...);
  return hipGetLastError();
}

template <auto Kernel, typename... Parameters>
hipError_t LaunchOverlapped(uint32_t blocks, int threads, hipStream_t stream,
                            const Parameters&... parameters) {
  return LaunchInTurn<Kernel>(blocks, threads, stream, parameters...);
}

}  // namespace attnd::gpu
