// Compares a kernel with the reference before it may serve.
#pragma once

#include <memory>

#include "kernels/api/backend.h"

namespace attnd::engine {

// Runs small problems of every type, head size class and kind of page that the kernel supports.
// Returns DEADLINE_EXCEEDED after `limit`. The check then keeps `backend` alive for as long as it
// hangs.
absl::Status CheckKernel(const std::shared_ptr<const Backend>& backend, const Kernel& kernel,
                         Seconds limit);

}  // namespace attnd::engine
