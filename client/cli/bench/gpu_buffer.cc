#include "client/cli/bench/gpu_buffer.h"

#include <array>
#include <atomic>
#include <thread>

#include <dlfcn.h>

#include "absl/strings/escaping.h"
#include "client/cli/base/failure.h"

namespace attnd::cli {
namespace {

// The driver's types, as cuda.h has them. A device is an int, and a result of 0 is success.
using Address = unsigned long long;
using Object = void*;  // A context, an event or a stream.
using IpcHandle = std::array<char, 64>;
using Uuid = std::array<char, 16>;
constexpr unsigned kEventWithoutTiming = 2;
constexpr unsigned kEventForOtherProcesses = 4;

// The driver packs smaller allocations together, and a handle would share them all.
constexpr int64_t kAllocationUnit = 2 << 20;

void* Symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw Failure("GPU memory needs NVIDIA's driver, libcuda.so.1");
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw Failure("libcuda.so.1 has no ", name);
  return symbol;
}

// Nothing converts the arguments, so each call names the function's exact parameter types.
template <typename... Parameters>
int TryDriver(const char* name, std::type_identity_t<Parameters>... arguments) {
  return reinterpret_cast<int (*)(Parameters...)>(Symbol(name))(arguments...);
}

template <typename... Parameters>
void Driver(const char* name, std::type_identity_t<Parameters>... arguments) {
  const int result = TryDriver<Parameters...>(name, arguments...);
  if (result == 0) return;
  const char* text = nullptr;
  TryDriver<int, const char**>("cuGetErrorString", result, &text);
  throw Failure(name, " failed with error ", result, ": ", text == nullptr ? "unknown" : text);
}

int FindDevice(const v1::Device& wanted) {
  if (wanted.uuid().empty()) throw Failure("the server's device ", wanted.name(), " is not a GPU");
  Driver<unsigned>("cuInit", 0);
  int count = 0;
  Driver<int*>("cuDeviceGetCount", &count);
  // The two UUIDs differ under MIG, where the first names the instance and the second the card.
  for (const char* get_uuid : {"cuDeviceGetUuid_v2", "cuDeviceGetUuid"}) {
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      int device = 0;
      Uuid uuid{};
      Driver<int*, int>("cuDeviceGet", &device, ordinal);
      Driver<Uuid*, int>(get_uuid, &uuid, device);
      if (absl::BytesToHexString({uuid.data(), uuid.size()}) == wanted.uuid()) return device;
    }
  }
  throw Failure("this process cannot see the server's ", wanted.name(), ", UUID ", wanted.uuid());
}

}  // namespace

// It is separate from GpuBuffer, so that a constructor that throws still frees its resources.
struct GpuBuffer::State {
  ~State() {
    if (context == nullptr) return;
    TryDriver<Object>("cuCtxSetCurrent", context);
    TryDriver<>("cuCtxSynchronize");
    if (event != nullptr) TryDriver<Object>("cuEventDestroy_v2", event);
    if (memory != 0) TryDriver<Address>("cuMemFree_v2", memory);
    TryDriver<int>("cuDevicePrimaryCtxRelease_v2", device);
  }

  // Another buffer may have made its own GPU current.
  void Enter() const { Driver<Object>("cuCtxSetCurrent", context); }

  int device = 0;
  Object context = nullptr;
  Object event = nullptr;
  Address memory = 0;
  std::atomic<std::chrono::milliseconds> delay;
};

GpuBuffer::GpuBuffer(const v1::Device& device, int64_t bytes, bool with_event)
    : state_(std::make_unique<State>()) {
  state_->device = FindDevice(device);
  Driver<Object*, int>("cuDevicePrimaryCtxRetain", &state_->context, state_->device);
  state_->Enter();
  const int64_t units = (bytes + kAllocationUnit - 1) / kAllocationUnit;
  Driver<Address*, size_t>("cuMemAlloc_v2", &state_->memory, units * kAllocationUnit);
  ipc_.set_device(device.name());
  IpcHandle handle{};
  Driver<IpcHandle*, Address>("cuIpcGetMemHandle", &handle, state_->memory);
  ipc_.set_memory_handle(handle.data(), handle.size());
  if (!with_event) return;
  Driver<Object*, unsigned>("cuEventCreate", &state_->event,
                            kEventWithoutTiming | kEventForOtherProcesses);
  handle = {};
  Driver<IpcHandle*, Object>("cuIpcGetEventHandle", &handle, state_->event);
  ipc_.set_event_handle(handle.data(), handle.size());
}

GpuBuffer::~GpuBuffer() = default;

void GpuBuffer::Write(int64_t offset, std::string_view bytes) {
  state_->Enter();
  Driver<Address, const void*, size_t>("cuMemcpyHtoD_v2", state_->memory + offset, bytes.data(),
                                       bytes.size());
  // A copy from pageable memory may return once it is staged.
  Driver<>("cuCtxSynchronize");
}

std::string GpuBuffer::Read(int64_t offset, int64_t size) {
  state_->Enter();
  std::string bytes(size, 0);
  Driver<void*, Address, size_t>("cuMemcpyDtoH_v2", bytes.data(), state_->memory + offset, size);
  return bytes;
}

void GpuBuffer::CopyLater(int64_t target, int64_t source, int64_t size,
                          std::chrono::milliseconds delay) {
  state_->Enter();
  state_->delay = delay;
  const auto wait = [](void* state) {
    std::this_thread::sleep_for(static_cast<State*>(state)->delay.load());
  };
  Driver<Object, void (*)(void*), void*>("cuLaunchHostFunc", nullptr, wait, state_.get());
  Driver<Address, Address, size_t, Object>("cuMemcpyDtoDAsync_v2", state_->memory + target,
                                           state_->memory + source, size, nullptr);
  Driver<Object, Object>("cuEventRecord", state_->event, nullptr);
}

}  // namespace attnd::cli
