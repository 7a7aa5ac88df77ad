#include <chrono>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include <hip/hip_runtime_api.h>

#include "tests/harness/controls.h"
#include "tests/harness/memory.h"
#include "tests/harness/workgroup.h"

namespace attnd::harness {
namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::lock_guard<std::recursive_mutex>;

// Held through every call, and so while kernels run.
std::recursive_mutex mutex;
thread_local hipError_t last_error = hipSuccess;
thread_local std::string fault;
thread_local bool fault_is_new = false;

hipError_t Fail(hipError_t error) { return last_error = error; }

hipError_t TakeFault() {
  return std::exchange(fault_is_new, false) ? Fail(hipErrorLaunchFailure) : hipSuccess;
}

// A stream's work, in order.
class Queue {
 public:
  void Defer(std::function<void()> work) { waiting_.push_back(std::move(work)); }

  // At once, if nothing is before it.
  void Do(std::function<void()> work) {
    Defer(std::move(work));
    if (waiting_.size() == 1) Drain();
  }

  // Counts all work so far.
  uint64_t end() const { return done_ + waiting_.size(); }
  bool Reached(uint64_t mark) const { return done_ >= mark; }

  void RunTo(uint64_t mark) {
    for (; done_ < mark; ++done_) {
      waiting_.front()();
      waiting_.pop_front();
    }
  }
  void Drain() { RunTo(end()); }

 private:
  std::deque<std::function<void()>> waiting_;
  uint64_t done_ = 0;
};

auto& streams = *new std::set<Stream*>;

}  // namespace

struct Stream {
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
};

// Each recording replaces the whole.
struct Event {
  std::shared_ptr<Queue> queue;
  uint64_t mark = 0;
  std::shared_ptr<Clock::time_point> time;

  bool Reached() const { return queue == nullptr || queue->Reached(mark); }
  void Await() const {
    if (!Reached()) queue->RunTo(mark);
  }
};

void Launch(uint32_t blocks, uint32_t threads, hipStream_t stream, std::function<void()> kernel) {
  if (blocks == 0 || threads == 0 || threads % kLanes != 0 || threads > kMostThreads ||
      uint64_t{blocks} * threads > UINT32_MAX) {
    last_error = hipErrorInvalidConfiguration;
    return;
  }
  const Lock lock(mutex);
  stream->queue->Defer([blocks, threads, kernel = std::move(kernel)] {
    if (fault_is_new) return;
    fault = RunGrid(blocks, threads, kernel);
    fault_is_new = !fault.empty();
  });
}

}  // namespace attnd::harness

using namespace attnd::harness;

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

const char* hipGetErrorString(hipError_t error) {
  if (error == hipErrorLaunchFailure) return fault.c_str();
  if (error == hipErrorInvalidConfiguration) return "invalid grid";
  if (error == hipErrorNotReady) return "not ready";
  if (error == hipErrorInvalidDevice) return "no such device";
  return error == hipErrorOutOfMemory ? "out of memory" : "invalid argument";
}

hipError_t hipGetDeviceCount(int* count) {
  *count = 1;
  return hipSuccess;
}

hipError_t hipSetDevice(int index) { return index == 0 ? hipSuccess : Fail(hipErrorInvalidValue); }

hipError_t hipDeviceGet(hipDevice_t* device, int index) { return hipSetDevice(*device = index); }

hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t device) {
  *uuid = {"harness"};
  return hipSetDevice(device);
}

// No real device has its PCI address.
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  *properties = {.name = "CPU harness",
                 .gcnArchName = "gfx942:sramecc+:xnack-",
                 .totalGlobalMem = kDeviceBytes,
                 .multiProcessorCount = 38 * controls.xcds,
                 .l2CacheSize = 4 << 20,
                 .pciDomainID = -1};
  return hipSetDevice(index);
}

hipError_t hipDeviceSynchronize() {
  const Lock lock(mutex);
  for (const Stream* stream : streams) stream->queue->Drain();
  return TakeFault();
}

hipError_t hipMalloc(void** memory, size_t bytes) {
  const Lock lock(mutex);
  *memory = bytes == 0 || controls.allocations_left-- <= 0 ? nullptr : Allocate(bytes);
  return *memory != nullptr || bytes == 0 ? hipSuccess : Fail(hipErrorOutOfMemory);
}

hipError_t hipFree(void* memory) {
  const Lock lock(mutex);
  const hipError_t error = hipDeviceSynchronize();
  return memory == nullptr || Free(memory) ? error : Fail(hipErrorInvalidValue);
}

hipError_t hipHostRegister(void* /*memory*/, size_t /*bytes*/, unsigned /*flags*/) {
  const Lock lock(mutex);
  return controls.allocations_left-- <= 0 ? Fail(hipErrorOutOfMemory) : hipSuccess;
}

hipError_t hipHostUnregister(void* /*memory*/) { return hipDeviceSynchronize(); }

hipError_t hipFreeAsync(void* memory, hipStream_t stream) {
  const Lock lock(mutex);
  if (AllocationAt(memory).data() != memory) return Fail(hipErrorInvalidValue);
  stream->queue->Do([=] { Free(memory); });
  return hipSuccess;
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, size_t* bytes, hipDeviceptr_t memory) {
  const Lock lock(mutex);
  const std::span<char> allocation = AllocationAt(memory);
  *base = allocation.data();
  *bytes = allocation.size();
  return allocation.empty() ? Fail(hipErrorInvalidValue) : hipSuccess;
}

hipError_t hipMemsetAsync(void* memory, int byte, size_t bytes, hipStream_t stream) {
  if (bytes == 0) return hipSuccess;
  const Lock lock(mutex);
  if (!IsAllocated(memory, bytes)) return Fail(hipErrorInvalidValue);
  stream->queue->Do([=] { Fill(memory, byte, bytes); });
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
  if (bytes == 0) return hipSuccess;
  const Lock lock(mutex);
  if ((kind != hipMemcpyDeviceToHost && !IsAllocated(to, bytes)) ||
      (kind != hipMemcpyHostToDevice && !IsAllocated(from, bytes))) {
    return Fail(hipErrorInvalidValue);
  }
  if (kind == hipMemcpyDeviceToDevice ||
      IsAllocated(kind == hipMemcpyHostToDevice ? from : to, bytes)) {
    stream->queue->Do([=] { std::memcpy(to, from, bytes); });
    return hipSuccess;
  }
  // As late as may be, so that a missing wait shows.
  observations.direct_bytes += static_cast<int64_t>(bytes);
  stream->queue->Defer([=] {
    std::memcpy(to, from, bytes);
    observations.direct_bytes_copied += static_cast<int64_t>(bytes);
  });
  return hipSuccess;
}

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  const Lock lock(mutex);
  *stream = *streams.insert(new Stream).first;
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  const Lock lock(mutex);
  const hipError_t error = hipStreamSynchronize(stream);
  streams.erase(stream);
  delete stream;
  return error;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  const Lock lock(mutex);
  stream->queue->Drain();
  return TakeFault();
}

hipError_t hipStreamQuery(hipStream_t stream) {
  const Lock lock(mutex);
  if (controls.lost) return Fail(hipErrorInvalidDevice);
  return stream->queue->Reached(stream->queue->end()) ? hipSuccess : Fail(hipErrorNotReady);
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned /*flags*/) {
  const Lock lock(mutex);
  if (!event->Reached()) stream->queue->Defer([recording = *event] { recording.Await(); });
  return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned /*flags*/) {
  *event = new Event;
  return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
  delete event;
  return hipSuccess;
}

hipError_t hipStreamWriteValue32(hipStream_t stream, void* word, uint32_t value,
                                 unsigned /*flags*/) {
  const Lock lock(mutex);
  stream->queue->Do([word, value] { std::memcpy(word, &value, sizeof(value)); });
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  const Lock lock(mutex);
  const auto time = std::make_shared<Clock::time_point>();
  stream->queue->Do([time] { *time = Clock::now(); });
  *event = {stream->queue, stream->queue->end(), time};
  return hipSuccess;
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  const Lock lock(mutex);
  event->Await();
  return TakeFault();
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t from, hipEvent_t to) {
  const Lock lock(mutex);
  if (from->time == nullptr || to->time == nullptr) return Fail(hipErrorInvalidValue);
  if (!from->Reached() || !to->Reached()) return Fail(hipErrorNotReady);
  *milliseconds = std::chrono::duration<float, std::milli>(*to->time - *from->time).count();
  return hipSuccess;
}
