#include "client/cpp/base/cuda.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include <dlfcn.h>

#include "absl/strings/escaping.h"
#include "client/cpp/base/fork.h"

namespace attnd::client::cuda {
namespace {

// CUDA_MEMCPY2D.
struct Copy2d {
  struct Side {
    size_t x = 0;
    size_t y = 0;
    int memory_type = 4;  // Unified: the address tells.
    const void* host = nullptr;
    const void* address = nullptr;
    void* array = nullptr;
    int64_t pitch = 0;
  };

  Side from;
  Side to;
  int64_t bytes = 0;
  int64_t rows = 0;
};

using Uuid = std::array<char, 16>;

Function<unsigned> initialize{"cuInit"};
Function<int*, int> get_device{"cuDeviceGet"};
Function<Uuid*, int> get_card_uuid{"cuDeviceGetUuid"};
Function<Uuid*, int> get_instance_uuid{"cuDeviceGetUuid_v2"};
Function<Object*, int> retain_context{"cuDevicePrimaryCtxRetain"};
Function<Object> push_context{"cuCtxPushCurrent_v2"};
Function<Object*> pop_context{"cuCtxPopCurrent_v2"};
Function<> synchronize_context{"cuCtxSynchronize"};
Function<Object> synchronize_event{"cuEventSynchronize"};
Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
Function<Object, int*> capture_status{"cuStreamIsCapturing"};
Function<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
Function<char*, size_t, unsigned> pin{"cuMemHostRegister_v2"};
Function<char*> unpin{"cuMemHostUnregister"};
Function<Object*, unsigned> create_event{"cuEventCreate"};
Function<Object> destroy_event{"cuEventDestroy_v2"};
Function<char**, size_t> allocate{"cuMemAlloc_v2"};
Function<char*> deallocate{"cuMemFree_v2"};
Function<IpcHandle*, char*> export_memory{"cuIpcGetMemHandle"};
Function<char*, const char*, size_t, Object> copy_1d{"cuMemcpyAsync"};
Function<const Copy2d*, Object> copy_2d{"cuMemcpy2DAsync_v2"};

constexpr int kMostGpus = 256;

struct NotedWork {
  std::mutex awaiting;
  std::mutex noting;
  std::map<std::shared_ptr<void>, int> gpu_of_event;
};

absl::StatusOr<int> DeviceOf(int gpu) {
  int device = 0;
  ATTND_TRY(initialize(0));
  ATTND_TRY(get_device(&device, gpu));
  return device;
}

absl::StatusOr<int> AttributeOf(int gpu, int attribute) {
  ATTND_ASSIGN(const int device, DeviceOf(gpu));
  int value = 0;
  ATTND_TRY(get_attribute(&value, attribute, device));
  return value;
}

}  // namespace

absl::StatusOr<void*> Symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (void* const symbol = library == nullptr ? nullptr : dlsym(library, name)) return symbol;
  return absl::FailedPreconditionError(
      absl::StrCat("GPU memory needs NVIDIA's driver, libcuda.so.1, with ", name));
}

absl::Status StatusOf(const char* name, int result) {
  constexpr int kOutOfMemory = 2;
  if (result == 0) return absl::OkStatus();
  ATTND_ASSIGN(void* const describe, Symbol("cuGetErrorString"));
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(describe)(result, &text);
  return {result == kOutOfMemory ? absl::StatusCode::kResourceExhausted
                                 : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(name, " failed with error ", result, ": ", text == nullptr ? "" : text)};
}

absl::Status On(int gpu, absl::FunctionRef<absl::Status()> work) {
  static constinit std::array<std::atomic<Object>, kMostGpus> contexts{};
  if (gpu < 0 || gpu >= std::ssize(contexts)) return Refuse("there is no GPU ", gpu);
  Object context = contexts[gpu];
  if (context == nullptr) {
    ATTND_ASSIGN(const int device, DeviceOf(gpu));
    ATTND_TRY(retain_context(&context, device));
    contexts[gpu] = context;
  }
  ATTND_TRY(push_context(context));
  constexpr int kRelaxed = 2;
  int mode = kRelaxed;
  absl::Status status = exchange_capture_mode(&mode);
  if (status.ok()) {
    status = work();
    status.Update(exchange_capture_mode(&mode));
  }
  status.Update(pop_context(&context));
  return status;
}

absl::Status SynchronizeAll(int gpu) {
  return On(gpu, [] { return synchronize_context(); });
}

absl::StatusOr<bool> IsCapturing(int gpu, Object stream) {
  int status = 0;
  ATTND_TRY(On(gpu, [&] { return capture_status(stream, &status); }));
  return status != 0;
}

bool IsTimeSliced(int gpu) {
  constexpr int kMpsEnabled = 133;
  return AttributeOf(gpu, kMpsEnabled).value_or(1) == 0;
}

bool SharesHostAddresses(int gpu) {
  constexpr int kCanUseHostPointerForRegisteredMemory = 91;
  return AttributeOf(gpu, kCanUseHostPointerForRegisteredMemory).value_or(0) != 0;
}

void NoteUnawaitedWork(int gpu, const std::shared_ptr<void>& event) {
  NotedWork& noted = OfThisProcess<NotedWork>();
  const std::lock_guard lock(noted.noting);
  noted.gpu_of_event[event] = gpu;
}

void AwaitNotedWork() {
  NotedWork& noted = OfThisProcess<NotedWork>();
  const std::lock_guard awaiting(noted.awaiting);
  std::unique_lock noting(noted.noting);
  const auto events = std::exchange(noted.gpu_of_event, {});
  noting.unlock();
  for (const auto& each : events) {
    On(each.second, [&] { return synchronize_event(each.first.get()); }).IgnoreError();
  }
}

absl::StatusOr<std::shared_ptr<char>> Pin(int gpu, std::shared_ptr<char> memory, int64_t bytes) {
  constexpr unsigned kPortableAndMapped = 3;
  char* const start = memory.get();
  ATTND_TRY(On(gpu, [&] { return pin(start, bytes, kPortableAndMapped); }));
  return std::shared_ptr<char>(
      start, [gpu, kept = std::move(memory), origin = OwningProcess()](char* pinned) mutable {
        if (!origin.inherited()) On(gpu, [&] { return unpin(pinned); }).IgnoreError();
        kept = nullptr;
      });
}

absl::StatusOr<std::shared_ptr<void>> NewEvent(unsigned flags) {
  Object event = nullptr;
  ATTND_TRY(create_event(&event, flags));
  return std::shared_ptr<void>(event, [origin = OwningProcess()](Object made) {
    if (!origin.inherited()) destroy_event(made).IgnoreError();
  });
}

absl::StatusOr<bool> HasUuid(int gpu, const std::string& uuid) {
  ATTND_ASSIGN(const int device, DeviceOf(gpu));
  for (auto* const get : {&get_instance_uuid, &get_card_uuid}) {
    Uuid own{};
    ATTND_TRY((*get)(&own, device));
    if (absl::BytesToHexString({own.data(), own.size()}) == uuid) return true;
  }
  return false;
}

absl::StatusOr<Allocation> Allocate(int gpu, int64_t bytes) {
  // The driver packs smaller allocations together, and a handle would share them all.
  constexpr int64_t kUnit = 2 << 20;
  Allocation made;
  ATTND_TRY(On(gpu, [&]() -> absl::Status {
    char* memory = nullptr;
    ATTND_TRY(allocate(&memory, (bytes + kUnit - 1) / kUnit * kUnit));
    made.memory.reset(memory, [gpu, origin = OwningProcess()](char* start) {
      if (!origin.inherited()) On(gpu, [&] { return deallocate(start); }).IgnoreError();
    });
    IpcHandle handle{};
    ATTND_TRY(export_memory(&handle, memory));
    made.ipc_handle.assign(handle.data(), handle.size());
    return absl::OkStatus();
  }));
  return made;
}

absl::Status CopyRows(const char* from, int64_t from_pitch, char* to, int64_t to_pitch,
                      int64_t bytes, int64_t rows, Object stream) {
  const auto [least, most] = std::minmax(from_pitch, to_pitch);
  if (rows > 1 && least >= bytes && most < INT32_MAX) {
    const Copy2d copy = {
        {.address = from, .pitch = from_pitch}, {.address = to, .pitch = to_pitch}, bytes, rows};
    return copy_2d(&copy, stream);
  }
  for (int64_t row = 0; row < rows; ++row) {
    ATTND_TRY(copy_1d(to + row * to_pitch, from + row * from_pitch, bytes, stream));
  }
  return absl::OkStatus();
}

}  // namespace attnd::client::cuda
