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
using PinnedMemory = std::unique_ptr<void, Destroyer<cudaFreeHost>>;

inline cudaError_t Create(Stream& stream) {
  cudaStream_t handle = nullptr;
  const cudaError_t error = cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking);
  stream.reset(handle);
  return error;
}

inline cudaError_t Create(Event& event) {
  cudaEvent_t handle = nullptr;
  const cudaError_t error = cudaEventCreate(&handle);
  event.reset(handle);
  return error;
}

inline cudaError_t Create(PinnedMemory& memory, size_t bytes) {
  void* handle = nullptr;
  const cudaError_t error = cudaMallocHost(&handle, bytes);
  memory.reset(handle);
  return error;
}

}  // namespace attnd::cuda
