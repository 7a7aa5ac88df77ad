// NVIDIA's side of kernels/gpu/kernels/portable.cuh.
#pragma once

#include <cuda_bf16.h>

#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/ptx/overlap.cuh"
#include "kernels/nvidia/common/ptx/quantized.cuh"

namespace attnd::gpu {

using Half = __half;
using BFloat = __nv_bfloat16;
using cuda::AwaitPrevious;
using cuda::Dequantize;
using cuda::LetNextStart;
using cuda::Quantize;

inline constexpr int kWarpLanes = 32;

__device__ __forceinline__ uint32_t FromLane(uint32_t word, int lane) {
  return __shfl_sync(cuda::kWholeWarp, word, lane);
}

__device__ __forceinline__ uint32_t SumOfLanes(uint32_t word) {
  return __reduce_add_sync(cuda::kWholeWarp, word);
}

template <auto Kernel, typename... Parameters>
cudaError_t LaunchInTurn(uint32_t blocks, int threads, cudaStream_t stream,
                         const Parameters&... parameters) {
  const cudaError_t error = cuda::AllowSharedMemory<Kernel>(0);
  if (error != cudaSuccess) return error;
  const cudaLaunchConfig_t config{.gridDim = blocks, .blockDim = dim3(threads), .stream = stream};
  return cudaLaunchKernelEx(&config, Kernel, parameters...);
}

template <auto Kernel, typename... Parameters>
cudaError_t LaunchOverlapped(uint32_t blocks, int threads, cudaStream_t stream,
                             const Parameters&... parameters) {
  const cudaError_t error = cuda::AllowSharedMemory<Kernel>(0);
  if (error != cudaSuccess) return error;
  return cuda::LaunchEarly<Kernel>(blocks, threads, 0, stream, parameters...);
}

}  // namespace attnd::gpu
