// GPU memory to share with a server. The driver is loaded at run time, so building needs no CUDA.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "attnd/v1/attnd.pb.h"

namespace attnd::cli {

// Use it from the thread that made it. Every function throws Failure when the driver does not do
// as asked.
class GpuBuffer {
 public:
  // At least `bytes`, on the GPU that the server describes as `device`.
  GpuBuffer(const v1::Device& device, int64_t bytes, bool with_event = false);
  ~GpuBuffer();

  // Names the memory, and the event if there is one.
  const v1::CudaIpc& ipc() const { return ipc_; }

  // These return when the copy is complete.
  void Write(int64_t offset, std::string_view bytes);
  std::string Read(int64_t offset, int64_t size);

  // Stands in for a model's kernel that is still running: returns at once, and after `delay` the
  // GPU copies within the buffer and reaches the event, which it must have.
  void CopyLater(int64_t target, int64_t source, int64_t size, std::chrono::milliseconds delay);

 private:
  struct State;
  std::unique_ptr<State> state_;
  v1::CudaIpc ipc_;
};

}  // namespace attnd::cli
