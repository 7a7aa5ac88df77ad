// The launch interface under this namespace's names, and what launches on NVIDIA have in common.
#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/gpu/kernels/launch.h"
#include "kernels/gpu/kernels/projection.h"

namespace attnd::cuda {

using gpu::Arguments;
using gpu::kCancelled;
using gpu::KernelSpec;
using gpu::Packed;
using gpu::PartialPitch;
using gpu::ProjectionArguments;
using gpu::ProjectionSpec;
using gpu::StepsOf;

// Where the portable kernels run.
inline bool IsAmpereOrLater(const cudaDeviceProp& device) { return device.major >= 8; }

// Lets `Kernel` have `bytes` of shared memory on the current device. All kernels ask for the same
// split with L1, since a multiprocessor must drain before it can change that.
template <auto Kernel>
cudaError_t AllowSharedMemory(int bytes) {
  static std::atomic<uint64_t> devices = 0;
  int device = 0;
  cudaError_t error = cudaGetDevice(&device);
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (error != cudaSuccess || (devices & bit) != 0) return error;
  const void* kernel = reinterpret_cast<const void*>(Kernel);
  error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  if (error != cudaSuccess) return error;
  error = cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared);
  if (error == cudaSuccess) devices |= bit;
  return error;
}

}  // namespace attnd::cuda
