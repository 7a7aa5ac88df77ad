// Keeps and merges the results of items whose keys are cut into parts.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/cpu/item_rows.h"

namespace attnd::cpu {

// The places of one run of a plan. Thread-safe.
class Partials {
 public:
  Partials(const Plan& plan, int32_t value_dim);

  void Keep(const WorkItem& item, int32_t row, const RowState& state);
  // Call once all of a part's rows are kept. The last part to end finishes the rows. It merges in
  // the parts' order, so the bits do not depend on which part that is.
  void End(const ItemRows& rows);

 private:
  // A row's max, its sum, and then its output.
  float* RowAt(int32_t place, int32_t row) const;

  int32_t value_dim_;
  int32_t place_rows_;
  std::unique_ptr<float[]> floats_;
  std::vector<std::atomic<int32_t>> ended_;  // By first place.
};

}  // namespace attnd::cpu
