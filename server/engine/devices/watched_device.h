// Wraps a device, notices when it has failed or hung, and lets no result through after that.
#pragma once

#include <memory>

#include "kernels/api/backend.h"
#include "server/engine/devices/fault.h"
#include "server/engine/devices/watchdog.h"

namespace attnd::engine {

// A call that fails with the device gets INTERNAL. Once `fault` is declared, by any device, all
// other calls get UNAVAILABLE, even those that were running and went well. It must override every
// method of Device, those with a default too.
class WatchedDevice final : public Device {
 public:
  WatchedDevice(const Backend& backend, Seconds hang_limit, std::shared_ptr<Fault> fault)
      : real_(backend.runtime),
        info_(backend.device),
        fault_(std::move(fault)),
        watchdog_(hang_limit) {}

  // Until then only a failed call makes it look at the device, and no call is late.
  void StartWatchdog();

  // The watchdog times an operation until it has been waited for.
  std::unique_ptr<Completion> Enqueue(const Operation& operation,
                                      const RunControl& control) override;
  std::unique_ptr<StagedOperation> Stage(const Operation& operation, uint32_t* flag,
                                         uint32_t value) override;
  absl::StatusOr<std::unique_ptr<Weight>> Pack(DType dtype, int32_t outputs, int32_t inputs,
                                               const void* weight, const void* bias) override;
  int64_t PackedBytes(DType dtype, int32_t outputs, int32_t inputs) const override {
    return real_->PackedBytes(dtype, outputs, inputs);
  }
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateInHomes(
      int64_t bytes, std::span<const Segment> segments) override;
  absl::Status Gather(void* host, std::span<void* const> sources, int64_t bytes) override;
  absl::Status Scatter(std::span<void* const> targets, const void* host, int64_t bytes) override;
  absl::Status Copy(std::span<void* const> targets, std::span<void* const> sources,
                    int64_t bytes) override;
  std::unique_ptr<Buffer> Pin(std::span<char> host) override { return real_->Pin(host); }
  absl::StatusOr<std::unique_ptr<Buffer>> OpenMemory(std::string_view handle, int64_t offset,
                                                     int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Signal>> OpenSignal(std::string_view handle) override;
  absl::Status Health() override;
  absl::StatusOr<std::vector<CacheCounts>> ReadCounters() override { return real_->ReadCounters(); }

 private:
  class WatchedCompletion;
  class WatchedStage;

  // Returns the result of a call that has ended, unless a device has failed by now.
  template <typename Result>
  Result Vouch(Result result);
  // Makes a call that moves so many bytes and cannot be stopped, unless a device has failed.
  template <typename Call>
  auto GuardMove(int64_t bytes, const Call& call) -> decltype(call());
  absl::Status Refusal() const;

  const std::shared_ptr<Device> real_;
  const DeviceInfo info_;
  const std::shared_ptr<Fault> fault_;
  Watchdog watchdog_;  // Last, so that its threads end before the rest is destroyed.
};

}  // namespace attnd::engine
