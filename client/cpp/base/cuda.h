// NVIDIA's driver. It is loaded at its first use, so that building needs no CUDA.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "client/cpp/base/errors.h"

namespace attnd::client::cuda {

// The driver's types, as cuda.h has them. A device is an int.
using Object = void*;  // A context, an event or a stream.
using IpcHandle = std::array<char, 64>;

absl::StatusOr<void*> Symbol(const char* name);
absl::Status StatusOf(const char* name, int result);

// Nothing checks the parameters against the driver's, so they must be exact.
template <typename... Parameters>
struct Function {
  absl::Status operator()(Parameters... arguments) {
    if (address == nullptr) {
      ATTND_ASSIGN(address, Symbol(name));
    }
    return StatusOf(name, reinterpret_cast<int (*)(Parameters...)>(address.load())(arguments...));
  }

  const char* name;
  std::atomic<void*> address = nullptr;
};

inline Function<Object> synchronize{"cuStreamSynchronize"};
inline Function<Object, Object> record_event{"cuEventRecord"};
inline Function<Object, Object, unsigned> await_event{"cuStreamWaitEvent"};
inline Function<char*, unsigned char, size_t, Object> fill{"cuMemsetD8Async"};
inline constexpr unsigned kEventWithoutTiming = 2;

// Runs `work` with the primary context of the GPU with that ordinal current. It may allocate and
// free while the program captures a graph, since a garbage collector frees things at any time.
absl::Status On(int gpu, absl::FunctionRef<absl::Status()> work);

// Waits for all of this process's streams on that GPU. That ends any capture, so no destructor may.
absl::Status SynchronizeAll(int gpu);
absl::StatusOr<bool> IsCapturing(int gpu, Object stream);
// False with a driver that is too old to say.
bool IsTimeSliced(int gpu);
// Whether its kernels find pinned memory at the host's addresses.
bool SharesHostAddresses(int gpu);

// A call that has returned may still need its regions and its weight, so whatever frees those waits
// for the events that have been noted.
void NoteUnawaitedWork(int gpu, const std::shared_ptr<void>& event);
void AwaitNotedWork();

// Lets that GPU reach whole pages of the host for as long as the result lasts. The driver waits for
// the GPU's queued work before it unpins them, as it does before it frees an Allocation.
absl::StatusOr<std::shared_ptr<char>> Pin(int gpu, std::shared_ptr<char> memory, int64_t bytes);

// Of the current context.
absl::StatusOr<std::shared_ptr<void>> NewEvent(unsigned flags);

// Whether a GPU has this Device.uuid. A MIG instance also has its card's.
absl::StatusOr<bool> HasUuid(int gpu, const std::string& uuid);

struct Allocation {
  std::shared_ptr<char> memory;
  std::string ipc_handle;
};

// Memory that another process can map. A framework's allocator cannot give that, as its blocks
// share allocations.
absl::StatusOr<Allocation> Allocate(int gpu, int64_t bytes);

// Enqueues the copy of `rows` runs of `bytes` each. Either side may be on the host.
absl::Status CopyRows(const char* from, int64_t from_pitch, char* to, int64_t to_pitch,
                      int64_t bytes, int64_t rows, Object stream);

}  // namespace attnd::client::cuda
