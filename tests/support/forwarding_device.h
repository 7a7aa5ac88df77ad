// A base for devices that a test controls.
#pragma once

#include <memory>

#include "kernels/api/backend.h"

namespace attnd::test {

// Leaves to a real device all that is not overridden. It stages nothing, so that every operation
// passes through Enqueue.
class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(std::shared_ptr<Device> real) : real_(std::move(real)) {}

  std::unique_ptr<Completion> Enqueue(const Operation& operation,
                                      const RunControl& control) override {
    return real_->Enqueue(operation, control);
  }
  absl::StatusOr<std::unique_ptr<Weight>> Pack(DType dtype, int32_t outputs, int32_t inputs,
                                               const void* weight, const void* bias) override {
    return real_->Pack(dtype, outputs, inputs, weight, bias);
  }
  int64_t PackedBytes(DType dtype, int32_t outputs, int32_t inputs) const override {
    return real_->PackedBytes(dtype, outputs, inputs);
  }
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override {
    return real_->Allocate(bytes);
  }
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateInHomes(
      int64_t bytes, std::span<const Segment> segments) override {
    return real_->AllocateInHomes(bytes, segments);
  }
  absl::Status Gather(void* host, std::span<void* const> sources, int64_t bytes) override {
    return real_->Gather(host, sources, bytes);
  }
  absl::Status Scatter(std::span<void* const> targets, const void* host, int64_t bytes) override {
    return real_->Scatter(targets, host, bytes);
  }
  absl::Status Copy(std::span<void* const> targets, std::span<void* const> sources,
                    int64_t bytes) override {
    return real_->Copy(targets, sources, bytes);
  }
  std::unique_ptr<Buffer> Pin(std::span<char> host) override { return real_->Pin(host); }
  absl::Status Health() override { return real_->Health(); }

 protected:
  Device& real() const { return *real_; }

 private:
  std::shared_ptr<Device> real_;
};

}  // namespace attnd::test
