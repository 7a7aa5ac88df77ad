// Host memory that the server has pinned, so that copies need no staging.
#pragma once

#include <memory>
#include <span>

#include "kernels/api/memory_manager.h"

namespace attnd::gpu {

// Keeps the contract of MemoryManager::Pin. The memory is pinned for all of the vendor's GPUs.
std::unique_ptr<Buffer> PinHost(int device, std::span<char> host);

// Whether one range that PinHost holds has all these bytes. Thread-safe.
bool IsPinned(const void* host, int64_t bytes);

}  // namespace attnd::gpu
