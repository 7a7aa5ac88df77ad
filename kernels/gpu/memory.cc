#include "kernels/gpu/memory.h"

#include <cstring>

#include "kernels/base/status_macros.h"
#include "kernels/gpu/resources.h"

namespace attnd::gpu {
namespace {

class GpuBuffer final : public Buffer {
 public:
  using Release = Error (*)(void*);

  GpuBuffer(int device, void* base, int64_t offset, Release release)
      : device_(device), base_(base), offset_(offset), release_(release) {}
  GpuBuffer(const GpuBuffer&) = delete;
  GpuBuffer& operator=(const GpuBuffer&) = delete;
  ~GpuBuffer() override {
    const Error error = ATTND_GPU(SetDevice)(device_);
    Forget(error == kSuccess ? release_(base_) : error);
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
  IpcEvent(int device, EventHandle event) : device_(device), event_(event) {}

  absl::StatusOr<bool> Ready() const override {
    ATTND_GPU_TRY(SetDevice(device_));
    const Error state = ATTND_GPU(EventQuery)(event_.get());
    if (state != kSuccess && state != ATTND_GPU(ErrorNotReady)) return ToStatus(state, "the event");
    return state == kSuccess;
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

absl::Status CannotOpen(const char* field, Error error) {
  Forget(error);
  return absl::InvalidArgumentError(
      absl::StrCat(field, " cannot be opened (", ATTND_GPU(GetErrorString)(error),
                   "): it must come from another live process that uses this GPU"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Buffer>> AllocateZeros(int device, int64_t bytes) {
  ATTND_GPU_TRY(SetDevice(device));
  void* memory = nullptr;
  if (const Error error = ATTND_GPU(Malloc)(&memory, bytes); error != kSuccess) {
    // The staging buffers of past calls may be in the way.
    Forget(error);
    ATTND_GPU_TRY(DeviceSynchronize());
    ATTND_TRY(TrimPool(device));
    ATTND_GPU_TRY(Malloc(&memory, bytes));
  }
  auto buffer = std::make_unique<GpuBuffer>(device, memory, 0, ATTND_GPU(Free));
  Stream stream;
  ATTND_GPU_CHECK(Create(stream));
  ATTND_GPU_TRY(MemsetAsync(memory, 0, bytes, stream.get()));
  ATTND_GPU_TRY(StreamSynchronize(stream.get()));
  return buffer;
}

absl::StatusOr<std::unique_ptr<Buffer>> OpenIpcMemory(int device, std::string_view handle,
                                                      int64_t offset, int64_t bytes) {
  constexpr const char* kField = "cuda.memory_handle";
  ATTND_ASSIGN(const auto ipc, ReadHandle<ATTND_GPU(IpcMemHandle_t)>(kField, handle));
  ATTND_GPU_TRY(SetDevice(device));
  void* memory = nullptr;
  const Error error =
      ATTND_GPU(IpcOpenMemHandle)(&memory, ipc, ATTND_GPU(IpcMemLazyEnablePeerAccess));
  if (error != kSuccess) return CannotOpen(kField, error);
  auto buffer = std::make_unique<GpuBuffer>(device, memory, offset, ATTND_GPU(IpcCloseMemHandle));

  const std::optional<int64_t> room = BytesFrom(memory);
  if (!room) return absl::InternalError("the driver does not give the size of the IPC allocation");
  if (offset < 0 || offset > *room || bytes > *room - offset) {
    return absl::InvalidArgumentError(absl::StrCat("cuda.offset is ", offset, " and size is ",
                                                   bytes, ", but the allocation has ", *room,
                                                   " bytes"));
  }
  return buffer;
}

absl::StatusOr<std::unique_ptr<Signal>> OpenIpcEvent(int device, std::string_view handle) {
  constexpr const char* kField = "cuda.event_handle";
  ATTND_ASSIGN(const auto ipc, ReadHandle<ATTND_GPU(IpcEventHandle_t)>(kField, handle));
  ATTND_GPU_TRY(SetDevice(device));
  EventHandle event = nullptr;
  const Error error = ATTND_GPU(IpcOpenEventHandle)(&event, ipc);
  if (error != kSuccess) return CannotOpen(kField, error);
  return std::make_unique<IpcEvent>(device, event);
}

absl::Status TrimPool(int device) {
  ATTND_GPU(MemPool_t) pool = nullptr;
  ATTND_GPU_TRY(DeviceGetDefaultMemPool(&pool, device));
  ATTND_GPU_TRY(MemPoolTrimTo(pool, 0));
  return absl::OkStatus();
}

}  // namespace attnd::gpu
