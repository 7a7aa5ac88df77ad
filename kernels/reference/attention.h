// Attention in float64, one row at a time: the oracle for every other kernel.
#pragma once

#include <vector>

#include "kernels/api/problem.h"

namespace attnd::reference {

struct Row {
  std::vector<double> out;
  double lse = 0;
  double spread = 0;  // The spread of out's elements, as ErrorBounds defines it.
};

// Reads only the inputs in `tensors`, which must be on the host. Pages are read as they are: new
// tokens are not stored. `sequence` is an element of problem.sequences.
Row AttendRow(const Problem& problem, const Tensors& tensors, const Sequence& sequence, int query,
              int head);

}  // namespace attnd::reference
