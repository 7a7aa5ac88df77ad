// Stands in for the part of HIP's runtime that the module uses, with one MI300X.
//
// A kernel runs only when the host waits for its stream, so a result that is read without a wait is
// wrong. What a kernel does wrong is the error of that wait.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace attnd::harness {
struct Stream;
struct Event;
}  // namespace attnd::harness

enum [[nodiscard]] hipError_t : uint8_t {
  hipSuccess,
  hipErrorInvalidValue,
  hipErrorInvalidConfiguration,
  hipErrorOutOfMemory,
  hipErrorNoDevice,
  hipErrorInvalidDevice,
  hipErrorNotReady,
  hipErrorLaunchFailure
};
enum hipMemcpyKind : uint8_t {
  hipMemcpyHostToDevice,
  hipMemcpyDeviceToHost,
  hipMemcpyDeviceToDevice
};
enum hipMemPoolAttr : uint8_t {
  hipMemPoolAttrReleaseThreshold,
  hipMemPoolReuseAllowInternalDependencies
};
inline constexpr unsigned hipStreamNonBlocking = 1;
inline constexpr unsigned hipEventBlockingSync = 1;
inline constexpr unsigned hipHostMallocMapped = 1;
inline constexpr unsigned hipHostMallocCoherent = 2;
inline constexpr unsigned hipHostRegisterPortable = 1;
inline constexpr unsigned hipHostRegisterMapped = 2;
inline constexpr unsigned hipIpcMemLazyEnablePeerAccess = 1;

using hipStream_t = attnd::harness::Stream*;
using hipEvent_t = attnd::harness::Event*;
using hipMemPool_t = void*;
using hipDeviceptr_t = void*;
using hipDevice_t = int;

struct dim3 {
  explicit dim3(uint32_t size) : x(size) {}
  uint32_t x;
};
struct hipUUID {
  char bytes[16];
};
struct hipIpcMemHandle_t {
  char reserved[64];
};
using hipIpcEventHandle_t = hipIpcMemHandle_t;
struct hipDeviceProp_t {
  char name[256];
  char gcnArchName[256];
  size_t totalGlobalMem;
  int multiProcessorCount;
  int l2CacheSize;
  int pciDomainID;
  int pciBusID;
  int pciDeviceID;
  int integrated;
};

hipError_t hipGetLastError();
const char* hipGetErrorString(hipError_t error);

hipError_t hipGetDeviceCount(int* count);
hipError_t hipSetDevice(int index);
hipError_t hipDeviceGet(hipDevice_t* device, int index);
hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t device);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index);
hipError_t hipDeviceSynchronize();

hipError_t hipMalloc(void** memory, size_t bytes);
hipError_t hipFree(void* memory);
hipError_t hipFreeAsync(void* memory, hipStream_t stream);
hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, size_t* bytes, hipDeviceptr_t memory);
hipError_t hipMemsetAsync(void* memory, int byte, size_t bytes, hipStream_t stream);
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream);

inline hipError_t hipMallocAsync(void** memory, size_t bytes, hipStream_t) {
  return hipMalloc(memory, bytes);
}
inline hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned) {
  return hipMalloc(memory, bytes);
}
inline hipError_t hipHostFree(void* memory) { return hipFree(memory); }
hipError_t hipHostRegister(void* memory, size_t bytes, unsigned flags);
hipError_t hipHostUnregister(void* memory);
inline hipError_t hipHostGetDevicePointer(void** device, void* host, unsigned /*flags*/) {
  *device = host;
  return hipSuccess;
}

// Nothing is pooled.
inline hipError_t hipDeviceGetDefaultMemPool(hipMemPool_t*, int) { return hipSuccess; }
inline hipError_t hipMemPoolSetAttribute(hipMemPool_t, hipMemPoolAttr, void*) { return hipSuccess; }
inline hipError_t hipMemPoolTrimTo(hipMemPool_t, size_t) { return hipSuccess; }

// No other process can have made a handle.
inline hipError_t hipIpcOpenMemHandle(void**, hipIpcMemHandle_t, unsigned) {
  return hipErrorInvalidValue;
}
inline hipError_t hipIpcOpenEventHandle(hipEvent_t*, hipIpcEventHandle_t) {
  return hipErrorInvalidValue;
}
inline hipError_t hipIpcCloseMemHandle(void*) { return hipErrorInvalidValue; }

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int priority);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipStreamQuery(hipStream_t stream);
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags);

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags);
hipError_t hipEventDestroy(hipEvent_t event);
hipError_t hipStreamWriteValue32(hipStream_t stream, void* word, uint32_t value, unsigned flags);
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream);
hipError_t hipEventSynchronize(hipEvent_t event);
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t from, hipEvent_t to);
inline hipError_t hipEventQuery(hipEvent_t event) { return hipEventSynchronize(event); }

namespace attnd::harness {
void Launch(uint32_t blocks, uint32_t threads, hipStream_t stream, std::function<void()> kernel);
}  // namespace attnd::harness
