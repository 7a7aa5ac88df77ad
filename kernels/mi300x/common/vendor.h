// AMD's runtime, as the host code in kernels/gpu/ sees it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <hip/hip_runtime_api.h>
#include <hip/hip_vector_types.h>

#define ATTND_GPU(name) hip##name

namespace attnd::gpu {

using DeviceProperties = hipDeviceProp_t;
inline constexpr hipError_t kOutOfMemory = hipErrorOutOfMemory;

// Kernels read and write it in place, so no XCD may keep a stale copy in its L2.
inline hipError_t AllocatePinned(void** memory, size_t bytes) {
  return hipHostMalloc(memory, bytes, hipHostMallocMapped | hipHostMallocCoherent);
}
inline hipError_t FreePinned(void* memory) { return hipHostFree(memory); }

// Once the stream's earlier work has ended, and its writes can be seen.
inline hipError_t WriteValue(hipStream_t stream, void* word, uint32_t value) {
  return hipStreamWriteValue32(stream, word, value, 0);
}

// From `memory` to the end of its allocation.
inline std::optional<int64_t> BytesFrom(void* memory) {
  hipDeviceptr_t base = nullptr;
  size_t size = 0;
  if (hipMemGetAddressRange(&base, &size, memory) != hipSuccess) return std::nullopt;
  return static_cast<char*>(base) + size - static_cast<char*>(memory);
}

}  // namespace attnd::gpu
