// A device's memory: buffers, packed weights, copies, and what other processes share.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/api/dtype.h"
#include "kernels/api/topology.h"

namespace attnd {

// A weight and its bias, in the form that all of a device's projection kernels read. Destroying it
// frees it, which may block.
class Weight {
 public:
  virtual ~Weight() = default;
  virtual int64_t bytes() const = 0;  // Of the device's memory.
};

// Memory that a device can address. Destroying it frees or unmaps it, which may block.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual void* data() const = 0;
};

// Bytes of a buffer that belong in one home's memory, or evenly in several.
struct Segment {
  int64_t offset = 0;
  int64_t bytes = 0;
  Homes homes;
};

// Another process's event.
class Signal {
 public:
  virtual ~Signal() = default;
  // Whether the work before its last recording has ended. Does not block.
  virtual absl::StatusOr<bool> Ready() const = 0;
};

// All methods are thread-safe and block. Buffers and signals keep what they need of the device.
class MemoryManager {
 public:
  virtual ~MemoryManager() = default;

  // `weight` is [outputs, inputs] and `bias` [outputs] or null, both on the host with any
  // alignment. Fails with RESOURCE_EXHAUSTED when there is no room.
  virtual absl::StatusOr<std::unique_ptr<Weight>> Pack(DType dtype, int32_t outputs, int32_t inputs,
                                                       const void* weight, const void* bias) = 0;
  // At least the bytes() of what Pack makes.
  virtual int64_t PackedBytes(DType dtype, int32_t outputs, int32_t inputs) const = 0;

  // Zeros, aligned to 256 bytes and backed by real memory, or RESOURCE_EXHAUSTED.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) = 0;
  // The same, with each segment in its homes as far as the system allows. They rise, and none
  // overlaps another.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> AllocateInHomes(
      int64_t bytes, std::span<const Segment> /*segments*/) {
    return Allocate(bytes);
  }

  // These move blocks of `bytes` each, which lie in allocated buffers. On the host they lie end to
  // end. No target may overlap another block.
  virtual absl::Status Gather(void* host, std::span<void* const> sources, int64_t bytes) = 0;
  virtual absl::Status Scatter(std::span<void* const> targets, const void* host, int64_t bytes) = 0;
  virtual absl::Status Copy(std::span<void* const> targets, std::span<void* const> sources,
                            int64_t bytes) = 0;

  // Lets the device, and others of its kind, copy straight from and to this memory of the host,
  // which becomes resident and must share no page with other pinned memory. Null where that gains
  // nothing or is refused, and copies are then staged. Destroying the result unpins it and waits
  // for the device, and no operation may be using it by then.
  virtual std::unique_ptr<Buffer> Pin(std::span<char> /*host*/) { return nullptr; }

  // Maps [offset, offset + bytes) of another process's allocation, which must be that large.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> OpenMemory(std::string_view /*handle*/,
                                                             int64_t /*offset*/,
                                                             int64_t /*bytes*/) {
    return absl::InvalidArgumentError("the device has no IPC memory");
  }
  virtual absl::StatusOr<std::unique_ptr<Signal>> OpenSignal(std::string_view /*handle*/) {
    return absl::InvalidArgumentError("the device has no IPC events");
  }
};

}  // namespace attnd
