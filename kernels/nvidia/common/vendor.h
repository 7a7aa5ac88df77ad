// NVIDIA's runtime, as the host code in kernels/gpu/ sees it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#define ATTND_GPU(name) cuda##name

namespace attnd::cuda {

// Finds a function of the driver through the runtime, so that the module loads on a machine with no
// driver. Null if there is none.
template <typename Function>
Function FindInDriver(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function>(function);
}

}  // namespace attnd::cuda

namespace attnd::gpu {

using DeviceProperties = cudaDeviceProp;
inline constexpr cudaError_t kOutOfMemory = cudaErrorMemoryAllocation;

inline cudaError_t AllocatePinned(void** memory, size_t bytes) {
  return cudaMallocHost(memory, bytes);
}
inline cudaError_t FreePinned(void* memory) { return cudaFreeHost(memory); }

// Once the stream's earlier work has ended, and its writes can be seen.
inline cudaError_t WriteValue(cudaStream_t stream, void* word, uint32_t value) {
  static const auto write =
      cuda::FindInDriver<PFN_cuStreamWriteValue32_v11070>("cuStreamWriteValue32");
  if (write == nullptr) return cudaErrorNotSupported;
  // The driver and the runtime number their errors alike.
  return static_cast<cudaError_t>(write(stream, reinterpret_cast<CUdeviceptr>(word), value, 0));
}

// From `memory` to the end of its allocation.
inline std::optional<int64_t> BytesFrom(void* memory) {
  static const auto range_of =
      cuda::FindInDriver<PFN_cuMemGetAddressRange_v3020>("cuMemGetAddressRange");
  const auto address = reinterpret_cast<CUdeviceptr>(memory);
  CUdeviceptr base = 0;
  size_t size = 0;
  if (range_of == nullptr || range_of(&base, &size, address) != CUDA_SUCCESS) return std::nullopt;
  return base + size - address;
}

}  // namespace attnd::gpu
