// A kernel with the result of its check at start.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <prometheus/counter.h>

#include "absl/status/status.h"
#include "kernels/api/kernel.h"

namespace attnd::engine {

template <typename Kind>
struct Checked {
  const Kind* kernel;
  std::string name;
  absl::Status check;  // The kernel serves only when this is OK.
  prometheus::Counter* flops;
};
using CheckedKernel = Checked<Kernel>;
using CheckedProjectionKernel = Checked<ProjectionKernel>;

// Null if none has the name.
template <typename Kind>
const Checked<Kind>* FindKernel(const std::vector<Checked<Kind>>& kernels,
                                const std::string& name) {
  const auto found = std::ranges::find(kernels, name, &Checked<Kind>::name);
  return found == kernels.end() ? nullptr : &*found;
}

// Whether the kernel may serve the problem or the projection.
bool Fits(const CheckedKernel& checked, const Problem& problem);
bool Fits(const CheckedProjectionKernel& checked, const Projection& projection);

// The refusals of a call that names no kernel, and of one that names a kernel with this `check`.
absl::Status OnlyDisabledKernels();
absl::Status Unfit(const char* field, const std::string& name, const absl::Status& check);

}  // namespace attnd::engine
