// Host memory for pages.
#pragma once

#include <memory>

#include "kernels/api/backend.h"

namespace attnd::cpu {

// Zeros, faulted in, and in huge pages where the system has them: with small ones, nearly every
// page of a shuffled cache would miss the TLB. RESOURCE_EXHAUSTED if that much is not available.
absl::StatusOr<std::unique_ptr<Buffer>> AllocateResident(int64_t bytes);

}  // namespace attnd::cpu
