// Host memory for pages, weights and the arrays of a call.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "kernels/api/backend.h"

namespace attnd::cpu {

inline constexpr int64_t kHugePageBytes = 2 << 20;

// Zeros, faulted in, and in huge pages where the system has them: with small ones, nearly every
// page of a shuffled cache would miss the TLB. RESOURCE_EXHAUSTED if that much is not available.
// `place` is given the memory, in whole pages, before any of it is touched.
absl::StatusOr<std::unique_ptr<Buffer>> AllocateResident(
    int64_t bytes, const std::function<void(std::byte*)>& place = nullptr);

}  // namespace attnd::cpu
