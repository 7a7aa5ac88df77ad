// A worker's loop over work items, which attention and Select share.
#pragma once

#include <memory>

#include "kernels/cpu/attention/item_rows.h"
#include "kernels/cpu/attention/paused_items.h"
#include "kernels/cpu/attention/resolved_list.h"
#include "kernels/cpu/host/thread_pool.h"

namespace attnd::cpu {

template <typename Driver>
struct DriverState final : ItemState {
  template <typename... Arguments>
  explicit DriverState(const MicroKernels& micro, Arguments&... arguments)
      : driver(micro, arguments...) {}

  void Take(const Problem& problem, const Tensors& tensors, const WorkItem& next) {
    item = next;
    if (!problem.lists) return;
    list.Resolve(problem, *problem.lists, tensors, item);
    item.keys = item.keys.Within({0, static_cast<int32_t>(list.keys().size())});
  }

  Driver driver;
  WorkItem item;  // With a list, its keys end where that does.
  ResolvedList list;
};

// Runs items until none is left, until a pause, or until a stop request. `run` has the members of a
// PassRun that are used here.
//
// A Driver is one worker's state, and is made only if the worker gets an item. It has Start, Step
// and End for an item's rows. Step absorbs the next tile of keys, or returns false. End gives the
// results to the run's partials.
template <typename Driver, typename Run, typename... More>
void Drive(const MicroKernels& micro, Run& run, Worker& worker, const More&... more) {
  using State = DriverState<Driver>;
  std::unique_ptr<State> state;
  do {
    std::unique_ptr<State> resumed = run.paused.template Resume<State>(worker);
    const bool starts = resumed == nullptr;
    if (!starts) {
      state = std::move(resumed);
    } else {
      const WorkItem* item = run.items.Next(worker.domain());
      if (item == nullptr || !worker.Proceed(run.stop)) return;
      if (state == nullptr) state = std::make_unique<State>(micro, run, worker, more...);
      state->Take(run.problem, run.tensors, *item);
    }
    const ItemRows rows(micro, run.problem, run.tensors, state->item, state->list.keys());
    if (starts) state->driver.Start(rows);
    while (state->driver.Step(rows)) {
      if (!worker.Proceed(run.stop)) return;
      if (worker.ShouldPause() && run.paused.Keep(state, worker)) return;
    }
    state->driver.End(rows, run.partials);
    run.partials.End(rows);
  } while (!worker.ShouldPause());
}

}  // namespace attnd::cpu
