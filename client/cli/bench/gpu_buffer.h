// GPU memory to share with a server.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "attnd/view.h"

namespace attnd::cli {

// Every function throws Failure when the driver does not do as asked.
class GpuBuffer {
 public:
  // At least `bytes`, on the GPU that the server describes as `device`.
  GpuBuffer(const v1::Device& device, int64_t bytes, bool with_event = false);

  // Names the memory, and the event if there is one.
  const v1::CudaIpc& ipc() const { return ipc_; }

  // These return when the copy is complete.
  void Write(int64_t offset, std::string_view bytes);
  std::string Read(int64_t offset, int64_t size);

  // Stands in for a model's kernel that is still running: returns at once, and after `delay` the
  // GPU copies within the buffer and reaches the event, which it must have.
  void CopyLater(int64_t target, int64_t source, int64_t size, std::chrono::milliseconds delay);

 private:
  client::TensorView At(int64_t offset, size_t size) const;

  const int gpu_;
  std::atomic<std::chrono::milliseconds> delay_;
  std::shared_ptr<void> event_;
  std::shared_ptr<char> memory_;  // Freeing it waits for the GPU.
  v1::CudaIpc ipc_;
};

}  // namespace attnd::cli
