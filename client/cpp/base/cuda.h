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
inline constexpr unsigned kEventWithoutTiming = 2;

// Runs `work` with the primary context of the GPU with that ordinal current.
absl::Status On(int gpu, absl::FunctionRef<absl::Status()> work);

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
