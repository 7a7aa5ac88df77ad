#include "kernels/cpu/device.h"

#include <algorithm>
#include <cstring>
#include <list>

#include "kernels/api/status_macros.h"
#include "kernels/cpu/kernel.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/store.h"
#include "kernels/cpu/thread_pool.h"

namespace attnd::cpu {
namespace {

// Waking a worker and hearing back from it takes about this long, so it is woken only for as much
// work.
constexpr double kWakeSeconds = 40e-6;
// Starting and finishing a row costs about as much as this many keys.
constexpr int32_t kRowKeys = 32;
// Tokens that a worker stores at a time.
constexpr int64_t kStoreTokens = 4;

class CpuDevice final : public Device {
 public:
  CpuDevice(const std::vector<Seat>& seats, const MicroKernels& micro)
      : micro_(micro), rates_(micro), pool_(seats) {}

  absl::StatusOr<KernelTimes> Run(const Problem& problem, const Tensors& tensors,
                                  std::span<const Pass> passes,
                                  const RunControl& control) override {
    const auto start = std::chrono::steady_clock::now();
    if (!tensors.slots.empty()) ATTND_TRY(Store(problem, tensors, control));
    if (!passes.empty()) ATTND_TRY(Attend(problem, tensors, passes, control));
    if (control.stop.stop_requested()) return absl::CancelledError("stopped during the kernel");
    return KernelTimes{.kernel = std::chrono::steady_clock::now() - start};
  }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override {
    return AllocateResident(bytes);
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
  // Runs a task that takes `seconds` on one core, on as many workers as it is worth.
  absl::Status Share(const ThreadPool::Task& task, double seconds, int64_t pieces, bool urgent) {
    const auto worth = static_cast<int64_t>(seconds / kWakeSeconds);
    if (worth < 2) return ThreadPool::RunHere(task);
    return pool_.Run(task, std::min(worth, pieces), urgent);
  }

  absl::Status Store(const Problem& problem, const Tensors& tensors, const RunControl& control) {
    const int64_t tokens = std::ssize(tensors.slots);
    std::atomic<int64_t> next = 0;
    const auto task = [&](Worker& worker) {
      for (int64_t first = 0; (first = next.fetch_add(kStoreTokens)) < tokens;) {
        worker.MakeWay();
        if (control.stop.stop_requested()) return;
        for (int64_t token = first; token < std::min(first + kStoreTokens, tokens); ++token) {
          StoreToken(micro_, problem, tensors, token);
        }
      }
    };
    const TensorBytes bytes = BytesOf(problem, tokens);
    // Each byte is read, and its target is fetched and written.
    const double seconds = 3.0 * static_cast<double>(bytes.k + bytes.v) / rates_.bytes_per_second;
    return Share(task, seconds, CeilDiv(tokens, kStoreTokens), control.urgent);
  }

  // A worker that finds no more items in one pass goes on to the next without waiting.
  absl::Status Attend(const Problem& problem, const Tensors& tensors, std::span<const Pass> passes,
                      const RunControl& control) {
    std::list<PassRun> runs;
    double seconds = 0;
    int64_t items = 0;
    for (const Pass& pass : passes) {
      runs.emplace_back(problem, tensors, *pass.plan, control.stop);
      seconds += SecondsOf(problem, *pass.plan);
      items += pass.plan->size();
    }
    const auto task = [&](Worker& worker) {
      const Pass* pass = passes.data();
      for (PassRun& run : runs) static_cast<const CpuKernel*>(pass++->kernel)->Work(run, worker);
    };
    return Share(task, seconds, items, control.urgent);
  }

  // On one core. It stops counting once the plan is worth every worker.
  double SecondsOf(const Problem& problem, const Plan& plan) const {
    const double elements = problem.key_dim + problem.value_dim;
    const double per_key = elements * SizeOf(problem.kv_dtype()) / rates_.bytes_per_second;
    const double per_pair = 2 * elements / rates_.flops_per_second;
    double seconds = 0;
    for (const std::vector<WorkItem>& items : plan.domains) {
      for (const WorkItem& item : items) {
        seconds += (item.keys.size() + kRowKeys) * std::max(per_key, item.rows() * per_pair);
        if (seconds > (pool_.size() + 1) * kWakeSeconds) return seconds;
      }
    }
    return seconds;
  }

  const MicroKernels micro_;
  const CoreRates rates_;
  ThreadPool pool_;
};

}  // namespace

std::shared_ptr<Device> MakeDevice(const std::vector<Seat>& seats, const MicroKernels& micro) {
  return std::make_shared<CpuDevice>(seats, micro);
}

}  // namespace attnd::cpu
