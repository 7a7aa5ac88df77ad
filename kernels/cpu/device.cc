#include "kernels/cpu/device.h"

#include <cstring>

#include <sys/mman.h>

#include "kernels/api/status_macros.h"
#include "kernels/cpu/kernel.h"
#include "kernels/cpu/store.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/tiled_attention.h"

namespace attnd::cpu {
namespace {

class HostBuffer final : public Buffer {
 public:
  HostBuffer(void* data, int64_t bytes) : data_(data), bytes_(bytes) {}
  ~HostBuffer() override { munmap(data_, bytes_); }
  void* data() const override { return data_; }

 private:
  void* data_;
  int64_t bytes_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const std::vector<Seat>& seats) : pool_(seats) {}

  absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors,
                                  std::span<const Pass> passes,
                                  const RunControl& control) override {
    const std::stop_token& stop = control.stop;
    const auto start = std::chrono::steady_clock::now();
    StoreTokens(problem, tensors, 0, std::ssize(tensors.slots));
    for (const Pass& pass : passes) {
      const MicroKernels& micro = static_cast<const CpuKernel*>(pass.kernel)->micro();
      ItemQueue queue(*pass.plan);
      ATTND_TRY(pool_.RunOnAll([&](int domain, std::vector<float>& scratch) {
        TiledAttention attention(micro, problem, tensors, pass.plan->tiling, scratch);
        while (const WorkItem* item = stop.stop_requested() ? nullptr : queue.Next(domain)) {
          attention.Run(*item, stop);
        }
      }));
    }
    if (stop.stop_requested()) return absl::CancelledError("stopped during the kernel");
    return KernelTimes{.kernel = std::chrono::steady_clock::now() - start};
  }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (data == MAP_FAILED) return absl::ResourceExhaustedError("the host is out of memory");
    return std::make_unique<HostBuffer>(data, bytes);
  }

  absl::Status Gather(void* host, std::span<void* const> sources, int64_t bytes) override {
    for (size_t i = 0; i < sources.size(); ++i) {
      std::memcpy(static_cast<char*>(host) + i * bytes, sources[i], bytes);
    }
    return absl::OkStatus();
  }

  absl::Status Scatter(std::span<void* const> targets, const void* host, int64_t bytes) override {
    for (size_t i = 0; i < targets.size(); ++i) {
      std::memcpy(targets[i], static_cast<const char*>(host) + i * bytes, bytes);
    }
    return absl::OkStatus();
  }

  absl::Status Copy(std::span<void* const> targets, std::span<void* const> sources,
                    int64_t bytes) override {
    for (size_t i = 0; i < targets.size(); ++i) std::memcpy(targets[i], sources[i], bytes);
    return absl::OkStatus();
  }

 private:
  ThreadPool pool_;
};

}  // namespace

std::shared_ptr<Device> MakeDevice(const std::vector<Seat>& seats) {
  return std::make_shared<CpuDevice>(seats);
}

}  // namespace attnd::cpu
