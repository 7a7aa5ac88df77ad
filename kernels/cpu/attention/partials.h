// Keeps and merges the partial results of split-K items.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "kernels/cpu/attention/item_rows.h"

namespace attnd::cpu {

// The partials of one run of a plan. An item's splits have memory only from their first result
// until they are merged, since all the partials of a large batch would take gigabytes. Thread-safe.
class Partials {
 public:
  Partials(const Plan& plan, int32_t value_dim);
  Partials(const Partials&) = delete;
  Partials& operator=(const Partials&) = delete;
  ~Partials();

  // Takes a row's state after all of its item's keys. Unless the item is a split, that finishes it.
  void EndRow(const ItemRows& rows, int32_t row, const RowState& state);
  // Call once all of an item's rows have ended. The last split to end finishes the rows. It merges
  // in the splits' order, so the bits do not depend on which split ends last.
  void End(const ItemRows& rows);

 private:
  struct SplitSet {
    std::atomic<float*> floats = nullptr;  // Owned.
    std::atomic<int32_t> ended = 0;
  };

  // A row's max, its sum, and then its output.
  float* RowAt(const WorkItem& item, int32_t split, int32_t row) const;

  int32_t value_dim_;
  std::vector<SplitSet> sets_;  // Indexed by the set's first partial.
};

}  // namespace attnd::cpu
