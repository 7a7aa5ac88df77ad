// Keeps and merges the results of items whose keys are cut into parts.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "kernels/cpu/attention/item_rows.h"

namespace attnd::cpu {

// The places of one run of a plan. A set of parts has memory only from its first result until it
// is merged, since all of a large batch's would take gigabytes. Thread-safe.
class Partials {
 public:
  Partials(const Plan& plan, int32_t value_dim);
  Partials(const Partials&) = delete;
  Partials& operator=(const Partials&) = delete;
  ~Partials();

  void Keep(const WorkItem& item, int32_t row, const RowState& state);
  // Call once all of a part's rows are kept. The last part to end finishes the rows. It merges in
  // the parts' order, so the bits do not depend on which part that is.
  void End(const ItemRows& rows);

 private:
  struct PartSet {
    std::atomic<float*> floats = nullptr;  // Owned.
    std::atomic<int32_t> ended = 0;
  };

  // A row's max, its sum, and then its output.
  float* RowAt(const WorkItem& item, int32_t part, int32_t row) const;

  int32_t value_dim_;
  std::vector<PartSet> sets_;  // By first place.
};

}  // namespace attnd::cpu
