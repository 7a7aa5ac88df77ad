// Compares a kernel with the reference before it may serve.
#pragma once

#include <memory>
#include <vector>

#include "kernels/api/backend.h"

namespace attnd::engine {

// Runs small problems of every type, head size class and kind of page that the kernel supports,
// and with index lists and a bias if it takes those. Returns DEADLINE_EXCEEDED after `limit`. The
// check then keeps `backend` alive for as long as it hangs.
absl::Status CheckKernel(const std::shared_ptr<const Backend>& backend, const Kernel& kernel,
                         Seconds limit);
// The same with small projections of every type, in each tile shape that the kernel offers.
absl::Status CheckKernel(const std::shared_ptr<const Backend>& backend,
                         const ProjectionKernel& kernel, Seconds limit);
// The same for what a fused layer adds, with the first of these kernels that take its parts.
absl::Status CheckFusedLayer(const std::shared_ptr<const Backend>& backend,
                             std::vector<const Kernel*> attention,
                             std::vector<const ProjectionKernel*> projection, Seconds limit);
// The same for both forms of Select.
absl::Status CheckSelect(const std::shared_ptr<const Backend>& backend, Seconds limit);

// The checks that a device's kernels go through. A test may pass in its own.
struct Checkers {
  template <typename Kind>
  using ForKernel = absl::Status (*)(const std::shared_ptr<const Backend>&, const Kind&, Seconds);

  ForKernel<Kernel> attention = CheckKernel;
  ForKernel<ProjectionKernel> projection = CheckKernel;
  decltype(&CheckFusedLayer) fused_layer = CheckFusedLayer;
  decltype(&CheckSelect) select = CheckSelect;
};

}  // namespace attnd::engine
