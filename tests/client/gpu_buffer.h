// GPU memory and an event to share with a server, as a caller of the region API would have them.
#pragma once

#include <chrono>
#include <thread>

#include "client/cli/base/failure.h"
#include "client/cli/bench/measure.h"
#include "client/cpp/base/cuda.h"

namespace attnd::test {

struct GpuBuffer {
  GpuBuffer(const v1::Device& device, int64_t bytes, bool with_event = false)
      : gpu(cli::FindGpu(device)), made(cli::ValueOf(client::cuda::Allocate(gpu, bytes))) {
    namespace cuda = client::cuda;
    constexpr unsigned kEventForOtherProcesses = 4;
    static cuda::Function<cuda::IpcHandle*, cuda::Object> export_event{"cuIpcGetEventHandle"};
    ipc.set_device(device.name());
    ipc.set_memory_handle(made.ipc_handle);
    if (!with_event) return;
    cuda::IpcHandle handle{};
    cli::Check(cuda::On(gpu, [&]() -> absl::Status {
      ATTND_ASSIGN(event, cuda::NewEvent(cuda::kEventWithoutTiming | kEventForOtherProcesses));
      return export_event(&handle, event.get());
    }));
    ipc.set_event_handle(handle.data(), handle.size());
  }

  // Stands in for a model's kernel that is still running: returns at once, and after 300 ms the GPU
  // copies within the buffer and reaches the event.
  void CopyLater(int64_t target, int64_t source, int64_t size) const {
    namespace cuda = client::cuda;
    static cuda::Function<cuda::Object, void (*)(void*), void*> enqueue{"cuLaunchHostFunc"};
    const auto wait = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(300)); };
    char* const memory = made.memory.get();
    cli::Check(cuda::On(gpu, [&]() -> absl::Status {
      ATTND_TRY(enqueue(nullptr, wait, nullptr));
      ATTND_TRY(cuda::CopyRows(memory + source, 0, memory + target, 0, size, 1, nullptr));
      return cuda::record_event(event.get(), nullptr);
    }));
  }

  int gpu;
  client::cuda::Allocation made;
  std::shared_ptr<void> event;
  v1::CudaIpc ipc;
};

}  // namespace attnd::test
