#include "client/cli/bench/gpu_buffer.h"

#include <thread>

#include "client/cli/base/failure.h"
#include "client/cpp/base/cuda.h"
#include "client/cpp/transport/wire.h"

namespace attnd::cli {
namespace {

namespace cuda = client::cuda;

int FindGpu(const v1::Device& wanted) {
  if (wanted.uuid().empty()) throw Failure("the server's device ", wanted.name(), " is not a GPU");
  for (int gpu = 0;; ++gpu) {
    const absl::StatusOr<bool> same = cuda::HasUuid(gpu, wanted.uuid());
    if (same.value_or(false)) return gpu;
    if (same.ok()) continue;
    throw Failure("this process cannot see the server's ", wanted.name(), ", UUID ", wanted.uuid(),
                  gpu == 0 ? ": " + std::string(same.status().message()) : "");
  }
}

}  // namespace

GpuBuffer::GpuBuffer(const v1::Device& device, int64_t bytes, bool with_event)
    : gpu_(FindGpu(device)) {
  constexpr unsigned kEventForOtherProcesses = 4;
  static cuda::Function<cuda::IpcHandle*, cuda::Object> export_event{"cuIpcGetEventHandle"};
  const cuda::Allocation made = ValueOf(cuda::Allocate(gpu_, bytes));
  memory_ = made.memory;
  ipc_.set_device(device.name());
  ipc_.set_memory_handle(made.ipc_handle);
  if (!with_event) return;
  cuda::IpcHandle handle{};
  Check(cuda::On(gpu_, [&]() -> absl::Status {
    ATTND_ASSIGN(event_, cuda::NewEvent(cuda::kEventWithoutTiming | kEventForOtherProcesses));
    return export_event(&handle, event_.get());
  }));
  ipc_.set_event_handle(handle.data(), handle.size());
}

client::TensorView GpuBuffer::At(int64_t offset, size_t size) const {
  client::TensorView view = client::BytesView({memory_.get() + offset, size});
  view.gpu = gpu_;
  return view;
}

void GpuBuffer::Write(int64_t offset, std::string_view bytes) {
  Check(client::Copy(client::BytesView(bytes), At(offset, bytes.size())));
}

std::string GpuBuffer::Read(int64_t offset, int64_t size) {
  std::string bytes(size, 0);
  Check(client::Copy(At(offset, size), client::BytesView(bytes)));
  return bytes;
}

void GpuBuffer::CopyLater(int64_t target, int64_t source, int64_t size,
                          std::chrono::milliseconds delay) {
  static cuda::Function<cuda::Object, void (*)(void*), void*> enqueue{"cuLaunchHostFunc"};
  delay_ = delay;
  const auto wait = [](void* buffer) {
    std::this_thread::sleep_for(static_cast<GpuBuffer*>(buffer)->delay_.load());
  };
  Check(cuda::On(gpu_, [&]() -> absl::Status {
    ATTND_TRY(enqueue(nullptr, wait, this));
    ATTND_TRY(client::Copy(At(source, size), At(target, size)));
    return cuda::record_event(event_.get(), nullptr);
  }));
}

}  // namespace attnd::cli
