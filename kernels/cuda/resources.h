// CUDA errors as status values, and owners for CUDA handles.
#pragma once

#include <memory>

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace attnd::cuda {

inline absl::Status ToStatus(cudaError_t error, const char* call) {
  cudaGetLastError();  // Keeps an error that is not sticky from being blamed on the next launch.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat(cudaGetErrorString(error), " in ", call)};
}

#define ATTND_CUDA_TRY(call)                                    \
  do {                                                          \
    if (const cudaError_t error = (call); error != cudaSuccess) \
      return ::attnd::cuda::ToStatus(error, #call);             \
  } while (false)

template <auto Destroy>
struct Destroyer {
  template <typename T>
  void operator()(T* handle) const {
    Destroy(handle);
  }
};

using Stream = std::unique_ptr<CUstream_st, Destroyer<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Destroyer<cudaEventDestroy>>;
using DeviceMemory = std::unique_ptr<void, Destroyer<cudaFree>>;
using PinnedMemory = std::unique_ptr<void, Destroyer<cudaFreeHost>>;

// The blocks of an urgent stream are placed before all others that are waiting.
inline cudaError_t Create(Stream& stream, bool urgent = false) {
  constexpr int kHighest = -100;  // The runtime clamps it.
  cudaStream_t handle = nullptr;
  const cudaError_t error =
      cudaStreamCreateWithPriority(&handle, cudaStreamNonBlocking, urgent ? kHighest : 0);
  stream.reset(handle);
  return error;
}

inline cudaError_t Create(Event& event) {
  cudaEvent_t handle = nullptr;
  const cudaError_t error = cudaEventCreate(&handle);
  event.reset(handle);
  return error;
}

inline cudaError_t Create(DeviceMemory& memory, size_t bytes) {
  void* handle = nullptr;
  const cudaError_t error = cudaMalloc(&handle, bytes);
  memory.reset(handle);
  return error;
}

inline cudaError_t Create(PinnedMemory& memory, size_t bytes) {
  void* handle = nullptr;
  const cudaError_t error = cudaMallocHost(&handle, bytes);
  memory.reset(handle);
  return error;
}

// Finds a function of the driver through the runtime, so that the module loads on a machine with no
// driver. Null if there is none.
template <typename Function>
Function FindInDriver(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function>(function);
}

}  // namespace attnd::cuda
