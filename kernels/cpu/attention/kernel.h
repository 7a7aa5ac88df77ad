// The interface between the CPU device and its attention kernels.
#pragma once

#include <algorithm>
#include <memory>
#include <stop_token>

#include "kernels/api/backend.h"
#include "kernels/cpu/attention/partials.h"
#include "kernels/cpu/attention/paused_items.h"
#include "kernels/cpu/host/thread_pool.h"
#include "kernels/cpu/host/workspace.h"
#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::cpu {

// The state that a kernel's workers share, besides the items.
class PassState {
 public:
  virtual ~PassState() = default;
};

// One run of one pass, shared by its workers.
struct PassRun {
  PassRun(const Problem& problem, const Tensors& tensors, const Plan& plan, std::stop_token stop,
          Workspace& workspace)
      : problem(problem),
        tensors(tensors),
        tiling(plan.tiling),
        stop(std::move(stop)),
        items(plan.domains),
        partials(plan, problem.value_dim),
        paused(workspace) {}

  const Problem& problem;
  const Tensors& tensors;
  const Tiling& tiling;
  const std::stop_token stop;
  ItemQueue<WorkItem> items;
  Partials partials;
  std::unique_ptr<PassState> state;
  PausedItems paused;
};

template <typename Driver>
struct DriverState final : ItemState {
  template <typename... Arguments>
  explicit DriverState(const MicroKernels& micro, Arguments&... arguments)
      : driver(micro, arguments...) {}

  Driver driver;
  const WorkItem* item = nullptr;
};

class CpuKernel : public Kernel {
 public:
  bool Supports(const Problem& /*problem*/) const override { return true; }

  // Makes a run's state, before any worker starts.
  virtual std::unique_ptr<PassState> Prepare(const Problem& /*problem*/, const Plan& /*plan*/,
                                             Workspace& /*workspace*/) const {
    return nullptr;
  }

  // Runs items until none is left, until a pause, or until a stop request, which leaves their rows
  // undefined.
  virtual void Work(PassRun& run, Worker& worker) const = 0;

 protected:
  // A Driver is one worker's state, and is made only if the worker gets an item. It has Start,
  // Step and End for an item's rows. Step absorbs the next tile of keys, or returns false. End
  // gives each row to Partials::EndRow.
  template <typename Driver, typename... More>
  static void Drive(const MicroKernels& micro, PassRun& run, Worker& worker, const More&... more) {
    using State = DriverState<Driver>;
    std::unique_ptr<State> state;
    do {
      std::unique_ptr<State> resumed = run.paused.Resume<State>(worker);
      const bool starts = resumed == nullptr;
      if (!starts) {
        state = std::move(resumed);
      } else {
        const WorkItem* item = run.items.Next(worker.domain());
        if (item == nullptr || !worker.Proceed(run.stop)) return;
        if (state == nullptr) state = std::make_unique<State>(micro, run, worker, more...);
        state->item = item;
      }
      const ItemRows rows(micro, run.problem, run.tensors, *state->item);
      if (starts) state->driver.Start(rows);
      while (state->driver.Step(rows)) {
        if (!worker.Proceed(run.stop)) return;
        if (worker.ShouldPause() && run.paused.Keep(state, worker)) return;
      }
      state->driver.End(rows, run.partials);
      run.partials.End(rows);
    } while (!worker.ShouldPause());
  }

  // In prefill, keeping and merging a split's row costs about as much as 50 keys.
  static constexpr int32_t kPrefillSplitKeys = 512;

  // The rows of an item: a multiple of `step`, and up to `most` if `most` is larger. Tall items
  // read K and V less often, but a small problem needs short ones to reach all workers, unless it
  // has a history to split.
  static int32_t ItemHeight(const Problem& problem, int32_t workers, int64_t most, int32_t step) {
    constexpr int64_t kItemsPerWorker = 4;
    if (!problem.batch_invariant) {
      const Visibility visibility(problem.rules);
      int64_t rows = 0;
      for (const Sequence& sequence : problem.sequences) {
        const int32_t history = visibility.KeysOf(sequence, 0).size() - sequence.queries;
        rows += int64_t{sequence.queries} * std::max(history / kPrefillSplitKeys, 1);
      }
      most = std::min(most, rows * problem.q_heads / (workers * kItemsPerWorker));
    }
    return static_cast<int32_t>(std::max<int64_t>(most / step, 1)) * step;
  }
};

// For long sequences. `workers` is how many the device has.
std::unique_ptr<Kernel> MakeTiledKernel(const MicroKernels& micro, int32_t workers);
std::unique_ptr<Kernel> MakeDotKernel(const MicroKernels& micro, const DotKernels& dot,
                                      int32_t workers);
std::unique_ptr<Kernel> MakeDecodeKernel(const MicroKernels& micro);
std::unique_ptr<Kernel> MakeDecodeKernel(MicroKernels micro, const DecodeProducts& products);

}  // namespace attnd::cpu
