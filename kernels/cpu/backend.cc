#include "kernels/cpu/backend.h"

#include <algorithm>
#include <cstring>

#include <sys/mman.h>

#include "kernels/api/status_macros.h"
#include "kernels/cpu/cpu_limit.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/tiled_attention.h"

namespace attnd::cpu {
namespace {

// A whole number of panels and strips in every form.
constexpr int32_t kTileKeys = 96;
constexpr int64_t kMostPanels = 8;
// What an item's Q and output may take of a core's L2.
constexpr int64_t kItemBytes = 384 << 10;
constexpr int64_t kItemsPerWorker = 4;

class TiledKernel final : public Kernel {
 public:
  TiledKernel(int32_t workers, const MicroKernels& micro) : workers_(workers), micro_(micro) {}

  std::string name() const override { return micro_.name; }
  bool Supports(const Problem& /*problem*/) const override { return true; }

  // Tall items read K and V less often, but a small problem needs short ones to reach all workers.
  Tiling TilingFor(const Problem& problem) const override {
    const int32_t panel_rows = micro_.panel_vectors * micro_.lanes;
    const int64_t row_bytes = int64_t{sizeof(float)} * (problem.key_dim + problem.value_dim);
    int64_t rows = kItemBytes / row_bytes;
    if (!problem.batch_invariant) {
      rows = std::min(rows, problem.query_rows() * problem.q_heads / (workers_ * kItemsPerWorker));
    }
    const auto panels =
        static_cast<int32_t>(std::clamp<int64_t>(rows / panel_rows, 1, kMostPanels));
    return {.rows = panels * panel_rows,
            .keys = kTileKeys,
            .row_step = micro_.lanes,
            .fold_heads = true};
  }

  const MicroKernels& micro() const { return micro_; }

 private:
  int32_t workers_;
  MicroKernels micro_;
};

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
    if (problem.paged()) return absl::UnimplementedError("the CPU does not read pages");
    const std::stop_token& stop = control.stop;
    const auto start = std::chrono::steady_clock::now();
    for (const Pass& pass : passes) {
      const MicroKernels& micro = static_cast<const TiledKernel*>(pass.kernel)->micro();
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

absl::StatusOr<Backend> OpenBackend(const BackendOptions& options,
                                    std::span<const MicroKernels> forms) {
  ATTND_ASSIGN(const Host host, DescribeHost(options.cpu_threads, CgroupCpuLimit()));
  Backend backend{.device = {.name = "cpu",
                             .model = host.model,
                             .memory_bytes = host.memory_bytes,
                             .topology = host.topology}};
  backend.runtime = std::make_shared<CpuDevice>(host.seats);
  for (const MicroKernels& micro : forms) {
    backend.kernels.push_back(std::make_unique<TiledKernel>(host.topology.workers(), micro));
  }
  return backend;
}

}  // namespace attnd::cpu
