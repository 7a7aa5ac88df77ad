// Stands before a device, notices when that has failed or hung, and lets no result through after.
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

  absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors,
                                  std::span<const Pass> passes, const RunControl& control) override;
  absl::StatusOr<KernelTimes> Project(const BoundProjection& product,
                                      std::span<const TokenRows> rows,
                                      const RunControl& control) override;
  absl::StatusOr<KernelTimes> RunLayer(const Problem& problem, const Tensors& tensors,
                                       std::span<const Pass> passes, const FusedLayer& layer,
                                       const RunControl& control) override;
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
  absl::StatusOr<std::unique_ptr<Buffer>> OpenMemory(std::string_view handle, int64_t offset,
                                                     int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Signal>> OpenSignal(std::string_view handle) override;
  absl::Status Health() override;
  absl::StatusOr<std::vector<CacheCounts>> ReadCounters() override { return real_->ReadCounters(); }

 private:
  // Returns call(), unless a device has failed before it or by its end.
  template <typename Call>
  auto Vet(const Call& call) -> decltype(call());
  // The same for call(control), with a control that the watchdog can stop too.
  template <typename Call>
  absl::StatusOr<KernelTimes> Guard(Seconds allowance, const RunControl& control, const Call& call);
  // The same for a call that moves so many bytes and cannot be stopped.
  template <typename Call>
  auto GuardMove(int64_t bytes, const Call& call) -> decltype(call());
  absl::Status Refusal() const;

  const std::shared_ptr<Device> real_;
  const DeviceInfo info_;
  const std::shared_ptr<Fault> fault_;
  Watchdog watchdog_;  // Last, so that its threads end before the rest is destroyed.
};

}  // namespace attnd::engine
