// A device's compute: it enqueues operations and reports their completion.
#pragma once

#include <chrono>
#include <memory>
#include <stop_token>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/api/operation.h"

namespace attnd {

using Seconds = std::chrono::duration<double>;

struct KernelTimes {
  Seconds wait{};    // Waiting for other calls to leave the device.
  Seconds copy{};    // Moving inputs to the device and outputs back.
  Seconds kernel{};  // All device work.
};

// A long call's right to compute, which one call on a device has at a time. The device takes it
// before its first kernel, offers it between pieces of the work, and releases it after the last.
class Turn {
 public:
  virtual ~Turn() = default;
  // Blocks until the call has the turn, and first gives it up if it has it already. Returns false
  // if a stop request comes first.
  virtual bool Take(const std::stop_token& stop) = 0;
  // Whether the call should end its piece and Take again. Thread-safe, and cheap enough for a tile.
  virtual bool Expired() = 0;
  // Does nothing unless the call has the turn.
  virtual void Release() = 0;
};

struct RunControl {
  std::stop_token stop;
  // A short call. Longer ones that are running make way for it, and then go on.
  bool high_priority = false;
  // Without it, a call keeps the device until it ends. The pieces change none of the result's bits.
  Turn* turn = nullptr;
  // The estimated time of a piece, on a device that must cut its work before it starts.
  Seconds piece{0.02};
};

// An operation that has been enqueued. Any one thread at a time may use it. It must not outlive its
// device, and destroying it waits for the operation.
class Completion {
 public:
  virtual ~Completion() = default;

  // Whether the operation has failed or its kernels have ended. Does not block.
  virtual bool Ready() = 0;
  // Blocks until the outputs are complete, which includes copying those that go to the host. It
  // polls on the calling thread, so no other has to wake. Call it once, and soon: the operation
  // holds a stream and its turn until then. After a stop request it returns CANCELLED soon. After
  // any error, the outputs and the new tokens' slots are undefined and no longer in use.
  virtual absl::StatusOr<KernelTimes> Wait() = 0;
};

// An operation that had ended by the time that Enqueue returned.
class Completed final : public Completion {
 public:
  explicit Completed(absl::StatusOr<KernelTimes> result) : result_(std::move(result)) {}

  bool Ready() override { return true; }
  absl::StatusOr<KernelTimes> Wait() override { return result_; }

 private:
  absl::StatusOr<KernelTimes> result_;
};

// An operation that needs only its kernels launched. Ready and Wait are for after Launch, and
// without that it can be destroyed at once.
class StagedOperation : public Completion {
 public:
  // Errors come from Wait.
  virtual void Launch() = 0;
};

// Thread-safe.
class Executor {
 public:
  virtual ~Executor() = default;

  // Starts the operation, and borrows what it points to until Wait returns. Errors come from Wait.
  //
  // On a GPU, a high-priority operation is asynchronous: this stages its inputs, launches its
  // kernels and returns. Such operations' kernels run in the order in which they were enqueued. It
  // can still block in these cases:
  //  - DeviceInfo::short_calls_in_flight of them have not been waited for.
  //  - At most 8 MiB of copies from the host are in flight, so larger inputs wait for theirs.
  //  - The driver blocks, as it may when it loads a kernel or finds more memory.
  //  - An operation of low priority waits for a stream and its turn, and launches all its pieces.
  //  - A CPU computes on the calling thread and its workers, and returns an operation that has
  //  ended.
  [[nodiscard]] virtual std::unique_ptr<Completion> Enqueue(const Operation& operation,
                                                            const RunControl& control) = 0;

  // Does all for a short operation but launch it, and reads none of its tensors, which lie in the
  // device's memory. After its kernels, the device itself writes `value` to `flag`, in memory that
  // MemoryManager::Pin has pinned. It holds up no other operation, and has no order among them.
  // Null if the device cannot do so, or not now.
  virtual std::unique_ptr<StagedOperation> Stage(const Operation& /*operation*/, uint32_t* /*flag*/,
                                                 uint32_t /*value*/) {
    return nullptr;
  }
};

// For callers that have nothing to do meanwhile.
inline absl::StatusOr<KernelTimes> RunAndWait(Executor& executor, const Operation& operation,
                                              const RunControl& control = {}) {
  return executor.Enqueue(operation, control)->Wait();
}

}  // namespace attnd
