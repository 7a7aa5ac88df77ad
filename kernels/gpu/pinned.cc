#include "kernels/gpu/pinned.h"

#include <map>
#include <mutex>

#include <sys/mman.h>

#include "kernels/gpu/resources.h"

namespace attnd::gpu {
namespace {

// The runtime tells whether an address is pinned, but not where that range ends.
struct PinnedRanges {
  std::mutex mutex;
  std::map<uintptr_t, size_t> sizes;  // By start.
};

PinnedRanges& Ranges() {
  static auto& ranges = *new PinnedRanges;
  return ranges;
}

class PinnedRange final : public Buffer {
 public:
  PinnedRange(int device, std::span<char> host) : device_(device), start_(host.data()) {
    const std::lock_guard lock(Ranges().mutex);
    Ranges().sizes[reinterpret_cast<uintptr_t>(start_)] = host.size();
  }
  PinnedRange(const PinnedRange&) = delete;
  PinnedRange& operator=(const PinnedRange&) = delete;
  ~PinnedRange() override {
    {
      const std::lock_guard lock(Ranges().mutex);
      Ranges().sizes.erase(reinterpret_cast<uintptr_t>(start_));
    }
    // Unregistering waits for the device too, but no thread can launch meanwhile.
    Forget(ATTND_GPU(SetDevice)(device_));
    Forget(ATTND_GPU(DeviceSynchronize)());
    Forget(ATTND_GPU(HostUnregister)(start_));
  }

  void* data() const override { return start_; }

 private:
  int device_;
  void* start_;
};

}  // namespace

std::unique_ptr<Buffer> PinHost(int device, std::span<char> host) {
  // No thread can launch while the driver registers, so the page faults are taken before that.
  madvise(host.data(), host.size(), MADV_POPULATE_WRITE);
  Error error = ATTND_GPU(SetDevice)(device);
  if (error == kSuccess) {
    error = ATTND_GPU(HostRegister)(
        host.data(), host.size(), ATTND_GPU(HostRegisterPortable) | ATTND_GPU(HostRegisterMapped));
  }
  Forget(error);
  return error == kSuccess ? std::make_unique<PinnedRange>(device, host) : nullptr;
}

bool IsPinned(const void* host, int64_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(host);
  const std::lock_guard lock(Ranges().mutex);
  const auto after = Ranges().sizes.upper_bound(first);
  if (after == Ranges().sizes.begin()) return false;
  const auto& [start, size] = *std::prev(after);
  return first + bytes <= start + size;
}

}  // namespace attnd::gpu
