// The interface between the CPU device and its attention kernels.
#pragma once

#include <algorithm>
#include <memory>
#include <stop_token>

#include "kernels/api/backend.h"
#include "kernels/api/rules/lists.h"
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
  // In prefill, keeping and merging a split's row costs about as much as 50 keys.
  static constexpr int32_t kPrefillSplitKeys = 512;

  // With lists an item has one query, so its group alone says which kernel suits it. A group of
  // `tall_rows` or more is a matrix product even in decode.
  static Crossover CrossoverAt(const Problem& problem, int32_t queries, int32_t tall_rows) {
    if (problem.group_size() >= tall_rows) return {.queries = 0};
    return {.queries = problem.lists ? static_cast<int32_t>(kMaxTokens - 1) : queries};
  }

  // The rows of an item: a multiple of `step`, and up to `most` if `most` is larger. Tall items
  // read K and V less often, but a small problem needs short ones to reach all workers, unless it
  // has a history to split.
  static int32_t ItemHeight(const Problem& problem, int32_t workers, int64_t most, int32_t step) {
    constexpr int64_t kItemsPerWorker = 4;
    if (problem.lists) most = std::min<int64_t>(most, RoundUp(problem.group_size(), step));
    if (!problem.batch_invariant) {
      const Visibility visibility(problem.rules);
      int64_t rows = 0;
      int32_t queries = 0;
      for (const Sequence& sequence : problem.sequences) {
        const KeyRange first = visibility.KeysOf(sequence, 0);
        const int32_t history =
            problem.lists ? MostListed(*problem.lists, first) : first.size() - sequence.queries;
        rows += int64_t{sequence.queries} * std::max(history / kPrefillSplitKeys, 1);
        queries = std::max(queries, sequence.queries);
      }
      // Decode is split evenly, and items with lists are alike, so one for each worker will do.
      const bool even = problem.lists || queries <= kMaxDecodeQueries;
      const int64_t share = rows * problem.q_heads / workers;
      most = std::min(most, even ? RoundUp<int64_t>(share, step) : share / kItemsPerWorker);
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
