#include "tests/fuzz/device.h"

#include <cstring>
#include <new>

#include "kernels/cpu/backend.h"
#include "tests/fuzz/target.h"
#include "tests/support/forwarding_device.h"

namespace attnd::fuzz {
namespace {

class Zeros final : public Buffer {
 public:
  explicit Zeros(int64_t bytes) : data_(std::memset(operator new(bytes, kAlignment), 0, bytes)) {}
  ~Zeros() override { ::operator delete(data_, kAlignment); }
  void* data() const override { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{256};

  void* data_;
};

class HeapDevice final : public test::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override {
    return HeapBuffer(bytes);
  }
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateInHomes(
      int64_t bytes, std::span<const Segment> /*segments*/) override {
    return HeapBuffer(bytes);
  }
};

}  // namespace

std::unique_ptr<Buffer> HeapBuffer(int64_t bytes) { return std::make_unique<Zeros>(bytes); }

Backend OpenCpu() {
  const cpu::MicroKernels portable = cpu::PortableMicroKernels();
  Backend backend =
      cpu::OpenBackend({.cpu_threads = 2, .hardware_counters = false}, {&portable, 1}).value();
  backend.runtime = std::make_shared<HeapDevice>(backend.runtime);
  return backend;
}

void RequireEmpty(store::Store& store, const store::Identity& caller) {
  const auto held = [&] {
    const store::DeviceQuota& target = store.quotas().devices().front();
    return caller.bytes.used() != 0 || target.pool_bytes.used() != 0 ||
           target.weight_bytes.used() != 0 || target.selection_bytes.used() != 0;
  };
  // Memory is freed on the store's own threads.
  const auto end = store::Clock::now() + std::chrono::seconds(20);
  while (held() && store::Clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  Require(!held(), "every byte is given back");
  const store::StoreStats stats = store.Stats();
  Require(stats.leases == 0 && stats.regions == 0 && stats.pools.empty() && stats.weights.empty() &&
              !store.InUse(),
          "nothing outlives its lease");
}

}  // namespace attnd::fuzz
