#include "kernels/cuda/memory.h"

#include <cstring>

#include <cudaTypedefs.h>

#include "kernels/api/status_macros.h"
#include "kernels/cuda/resources.h"

namespace attnd::cuda {
namespace {

class GpuBuffer final : public Buffer {
 public:
  using Release = cudaError_t (*)(void*);

  GpuBuffer(int device, void* base, int64_t offset, Release release)
      : device_(device), base_(base), offset_(offset), release_(release) {}
  GpuBuffer(const GpuBuffer&) = delete;
  GpuBuffer& operator=(const GpuBuffer&) = delete;
  ~GpuBuffer() override {
    if (cudaSetDevice(device_) != cudaSuccess || release_(base_) != cudaSuccess) cudaGetLastError();
  }

  void* data() const override { return static_cast<char*>(base_) + offset_; }

 private:
  int device_;
  void* base_;
  int64_t offset_;
  Release release_;
};

class IpcEvent final : public Signal {
 public:
  IpcEvent(int device, cudaEvent_t event) : device_(device), event_(event) {}

  absl::StatusOr<bool> Ready() const override {
    ATTND_CUDA_TRY(cudaSetDevice(device_));
    const cudaError_t state = cudaEventQuery(event_.get());
    if (state == cudaSuccess || state == cudaErrorNotReady) return state == cudaSuccess;
    return ToStatus(state, "cudaEventQuery");
  }

 private:
  int device_;
  Event event_;
};

template <typename Handle>
absl::StatusOr<Handle> ReadHandle(const char* field, std::string_view bytes) {
  Handle handle;
  if (bytes.size() != sizeof(handle)) {
    return absl::InvalidArgumentError(
        absl::StrCat(field, " has ", bytes.size(), " bytes, but must have ", sizeof(handle)));
  }
  std::memcpy(&handle, bytes.data(), bytes.size());
  return handle;
}

absl::Status CannotOpen(const char* field, cudaError_t error) {
  cudaGetLastError();
  return absl::InvalidArgumentError(
      absl::StrCat(field, " cannot be opened (", cudaGetErrorString(error),
                   "): it must come from another live process that uses this GPU"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Buffer>> AllocateZeros(int device, int64_t bytes) {
  ATTND_CUDA_TRY(cudaSetDevice(device));
  void* memory = nullptr;
  if (cudaMalloc(&memory, bytes) != cudaSuccess) {
    // The staging buffers of past calls may be in the way.
    cudaGetLastError();
    cudaMemPool_t staging = nullptr;
    ATTND_CUDA_TRY(cudaDeviceGetDefaultMemPool(&staging, device));
    ATTND_CUDA_TRY(cudaDeviceSynchronize());
    ATTND_CUDA_TRY(cudaMemPoolTrimTo(staging, 0));
    ATTND_CUDA_TRY(cudaMalloc(&memory, bytes));
  }
  auto buffer = std::make_unique<GpuBuffer>(device, memory, 0, cudaFree);
  Stream stream;
  ATTND_CUDA_TRY(Create(stream));
  ATTND_CUDA_TRY(cudaMemsetAsync(memory, 0, bytes, stream.get()));
  ATTND_CUDA_TRY(cudaStreamSynchronize(stream.get()));
  return buffer;
}

absl::StatusOr<std::unique_ptr<Buffer>> OpenIpcMemory(int device, std::string_view handle,
                                                      int64_t offset, int64_t bytes) {
  constexpr const char* kField = "cuda.memory_handle";
  ATTND_ASSIGN(const auto ipc, ReadHandle<cudaIpcMemHandle_t>(kField, handle));
  ATTND_CUDA_TRY(cudaSetDevice(device));
  void* memory = nullptr;
  const cudaError_t error = cudaIpcOpenMemHandle(&memory, ipc, cudaIpcMemLazyEnablePeerAccess);
  if (error != cudaSuccess) return CannotOpen(kField, error);
  auto buffer = std::make_unique<GpuBuffer>(device, memory, offset, cudaIpcCloseMemHandle);

  static const auto range_of = FindInDriver<PFN_cuMemGetAddressRange_v3020>("cuMemGetAddressRange");
  const auto address = reinterpret_cast<CUdeviceptr>(memory);
  CUdeviceptr base = 0;
  size_t size = 0;
  if (range_of == nullptr || range_of(&base, &size, address) != CUDA_SUCCESS) {
    return absl::InternalError("the driver does not give the size of the IPC allocation");
  }
  const auto room = static_cast<int64_t>(base + size - address);
  if (offset < 0 || offset > room || bytes > room - offset) {
    return absl::InvalidArgumentError(absl::StrCat("cuda.offset is ", offset, " and size is ",
                                                   bytes, ", but the allocation has ", room,
                                                   " bytes"));
  }
  return buffer;
}

absl::StatusOr<std::unique_ptr<Signal>> OpenIpcEvent(int device, std::string_view handle) {
  constexpr const char* kField = "cuda.event_handle";
  ATTND_ASSIGN(const auto ipc, ReadHandle<cudaIpcEventHandle_t>(kField, handle));
  ATTND_CUDA_TRY(cudaSetDevice(device));
  cudaEvent_t event = nullptr;
  const cudaError_t error = cudaIpcOpenEventHandle(&event, ipc);
  if (error != cudaSuccess) return CannotOpen(kField, error);
  return std::make_unique<IpcEvent>(device, event);
}

}  // namespace attnd::cuda
