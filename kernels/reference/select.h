// Select in float64, and a sample of it for checking a device.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/api/operation.h"
#include "kernels/reference/sample.h"

namespace attnd::reference {

struct SelectSample {
  // `problem` is as Selector describes it. The weights are N(0, 1).
  SelectSample(Problem problem, const Selector& selector, uint32_t seed);

  // As Sample::PrepareRun. The operation borrows this object.
  SelectOp PrepareRun();

  Sample keys;  // Has the problem, q, the masks and the pages.
  Selector selector;
  std::vector<float> weights;
  std::vector<int32_t> indices;  // A run's result.
};

// Checks the form of each list, and that no candidate that is left out beats one that is in by more
// than f32's sums can err. Of two whose scores are exactly equal at 0 or +inf, the lower must win.
absl::Status Compare(const SelectSample& sample, int query_step = 1);

}  // namespace attnd::reference
