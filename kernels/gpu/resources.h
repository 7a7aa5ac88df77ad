// The runtime's errors as status values, and owners for its handles.
#pragma once

#include <memory>
#include <type_traits>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/kernels/vendor.h"

namespace attnd::gpu {

// Keeps an error that is not sticky from being blamed on the next launch.
inline void Forget(Error error) {
  if (error != kSuccess) static_cast<void>(ATTND_GPU(GetLastError)());
}

inline absl::Status ToStatus(Error error, const char* call) {
  if (error == kSuccess) return absl::OkStatus();
  Forget(error);
  if (error == kOutOfMemory) {
    return absl::ResourceExhaustedError(
        "the GPU is out of memory: make the call smaller, or free some pools or weights");
  }
  return absl::InternalError(absl::StrCat(ATTND_GPU(GetErrorString)(error), " in ", call));
}

// Returns if an expression of type Error fails.
#define ATTND_GPU_CHECK(call) ATTND_TRY(::attnd::gpu::ToStatus(call, #call))
// The same for a function of the runtime, named without its prefix.
#define ATTND_GPU_TRY(call) ATTND_GPU_TRY_(ATTND_GPU(call))
#define ATTND_GPU_TRY_(call) ATTND_GPU_CHECK(call)

template <auto Destroy>
struct Destroyer {
  template <typename T>
  void operator()(T* handle) const {
    Forget(Destroy(handle));
  }
};

using Stream =
    std::unique_ptr<std::remove_pointer_t<StreamHandle>, Destroyer<ATTND_GPU(StreamDestroy)>>;
using Event =
    std::unique_ptr<std::remove_pointer_t<EventHandle>, Destroyer<ATTND_GPU(EventDestroy)>>;
using DeviceMemory = std::unique_ptr<void, Destroyer<ATTND_GPU(Free)>>;
using PinnedMemory = std::unique_ptr<void, Destroyer<FreePinned>>;

// The blocks of a high-priority stream are placed before all others that are waiting.
inline Error Create(Stream& stream, bool high_priority = false) {
  constexpr int kHighest = -100;  // The runtime clamps it.
  StreamHandle handle = nullptr;
  const Error error = ATTND_GPU(StreamCreateWithPriority)(&handle, ATTND_GPU(StreamNonBlocking),
                                                          high_priority ? kHighest : 0);
  stream.reset(handle);
  return error;
}

// A thread that synchronises with an event spins, unless the event is made with `sleeps`.
inline Error Create(Event& event, bool sleeps = false) {
  EventHandle handle = nullptr;
  const Error error =
      ATTND_GPU(EventCreateWithFlags)(&handle, sleeps ? ATTND_GPU(EventBlockingSync) : 0);
  event.reset(handle);
  return error;
}

inline Error Create(DeviceMemory& memory, size_t bytes) {
  void* handle = nullptr;
  const Error error = ATTND_GPU(Malloc)(&handle, bytes);
  memory.reset(handle);
  return error;
}

inline Error Create(PinnedMemory& memory, size_t bytes) {
  void* handle = nullptr;
  const Error error = AllocatePinned(&handle, bytes);
  memory.reset(handle);
  return error;
}

}  // namespace attnd::gpu
