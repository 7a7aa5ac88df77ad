#include "kernels/cpu/backend.h"

#include <algorithm>

#include "kernels/api/status_macros.h"
#include "kernels/cpu/cpu_limit.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/kernel.h"

namespace attnd::cpu {
namespace {

// A whole number of panels and strips in every form.
constexpr int32_t kTileKeys = 96;
constexpr int64_t kMostPanels = 8;
// What an item's Q and output may take of a core's L2.
constexpr int64_t kItemBytes = 384 << 10;
constexpr int64_t kItemsPerWorker = 4;

class TiledKernel final : public CpuKernel {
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

  const MicroKernels& micro() const override { return micro_; }

 private:
  int32_t workers_;
  MicroKernels micro_;
};

}  // namespace

absl::StatusOr<Backend> OpenBackend(const BackendOptions& options,
                                    std::span<const MicroKernels> forms) {
  ATTND_ASSIGN(const Host host, DescribeHost(options.cpu_threads, CgroupCpuLimit()));
  Backend backend{.device = {.name = "cpu",
                             .model = host.model,
                             .memory_bytes = host.memory_bytes,
                             .topology = host.topology}};
  backend.runtime = MakeDevice(host.seats);
  for (const MicroKernels& micro : forms) {
    backend.kernels.push_back(std::make_unique<TiledKernel>(host.topology.workers(), micro));
  }
  return backend;
}

}  // namespace attnd::cpu
