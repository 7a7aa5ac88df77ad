// One run of Select, shared by its workers. No score is kept beyond its tile, unless a shortlist
// takes it.
#pragma once

#include <atomic>
#include <stop_token>
#include <vector>

#include "kernels/api/operation.h"
#include "kernels/cpu/attention/paused_items.h"
#include "kernels/cpu/select/index_products.h"
#include "kernels/cpu/select/shortlist.h"

namespace attnd::cpu {

// Keeps the shortlists of splits until they can be merged, and writes the result. Thread-safe.
class SplitShortlists {
 public:
  SplitShortlists(const SelectOp& operation, const Plan& plan)
      : operation_(operation), splits_(plan.partials), ended_(plan.partials) {}

  // Takes an item's lists, in the result's order. Unless the item is a split, that finishes it.
  void Take(const WorkItem& item, std::span<Shortlist> lists);
  // Call after Take. The last split to end finishes the item.
  void End(const ItemRows& rows);

 private:
  void Write(const WorkItem& item, std::span<Shortlist> lists) const;

  const SelectOp& operation_;
  std::vector<std::vector<Shortlist>> splits_;
  std::vector<std::atomic<int32_t>> ended_;  // Indexed by an item's first partial.
};

// Borrows the operation, whose new keys must be stored.
struct SelectRun {
  SelectRun(const SelectOp& operation, int32_t workers, std::stop_token stop, Workspace& workspace);

  // As CpuKernel::Work.
  void Work(const IndexKernels& kernels, Worker& worker);

  const SelectOp& operation;
  const Problem& problem;
  const Tensors& tensors;
  const std::stop_token stop;
  const Plan plan;
  ItemQueue<WorkItem> items;
  SplitShortlists partials;
  PausedItems paused;
};

}  // namespace attnd::cpu
