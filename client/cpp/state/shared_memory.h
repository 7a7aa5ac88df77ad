// Making memory that a server on this machine maps, and handing it over.
#pragma once

#include <memory>
#include <string>

#include "attnd/region.h"
#include "client/cpp/state/lease_state.h"

namespace attnd::client {

struct SharedMemory {
  std::shared_ptr<char> memory;
  int gpu;
  Region region;  // The server unmaps the memory before it is freed here.
};

// Whole pages of zeros that are shared with nobody.
absl::StatusOr<std::shared_ptr<char>> MapPrivate(int64_t size);

// Whether this process can make so much, and reach the socket that takes the server's host regions.
absl::Status MayShareHost(const v1::Regions& offered, int64_t size, const Budget& budget);

absl::StatusOr<SharedMemory> ShareHost(const std::shared_ptr<LeaseState>& lease, int64_t size,
                                       const Budget& budget);

// `device` is the server's name for the GPU of that ordinal.
absl::StatusOr<SharedMemory> ShareGpu(const std::shared_ptr<LeaseState>& lease, int gpu,
                                      const std::string& device, int64_t size,
                                      const Budget& budget);

// Over gRPC if the server allows that, and otherwise as a process of its own user.
absl::StatusOr<Region> RegisterIpc(const std::shared_ptr<LeaseState>& lease,
                                   const v1::CudaIpc& memory, int64_t size, const Budget& budget);

}  // namespace attnd::client
