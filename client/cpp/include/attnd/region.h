// Memory shared with a server on the same machine, so that tensors skip the socket.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/lease.h"

namespace attnd::client {

struct Generations;

// Use a region through the Client of its lease, or a copy of it. That client keeps the generation
// in each slice current. When a call on the region ends with no answer, the region is busy: the
// server may still read and write it. The client fences it before the next call that names it.
class Region : public Leased {
 public:
  // The caller's GPU memory, which must stay allocated until the region has been released.
  static absl::StatusOr<Region> RegisterCuda(const Lease& lease, const v1::CudaIpc& memory,
                                             int64_t size, const CallOptions& options = {});

  int64_t size() const { return size_; }

  // These name bytes of the region, and touch none. `offset` is a multiple of 16.
  v1::RegionSlice Slice(int64_t offset, int64_t size) const;
  v1::Tensor TensorAt(int64_t offset, v1::DataType dtype, const std::vector<int64_t>& shape) const;

  bool busy() const;

  // Fences the region if it is busy. After a failed call, do this before touching the memory.
  absl::Status Settle(const CallOptions& options = {}) const;

  // Returns once no call sent before now can touch the region.
  absl::Status Fence(const CallOptions& options = {}) const;

  // For the library's other classes.
  Region(const std::shared_ptr<LeaseState>& lease, const v1::Region& region);

 private:
  int64_t size_;
  std::shared_ptr<Generations> generations_;
};

// Zeroed host memory that both processes map. The server must be this user's, or have
// --region-socket.
class HostRegion : public Region {
 public:
  static absl::StatusOr<HostRegion> Create(const Lease& lease, int64_t size,
                                           const CallOptions& options = {});

  // The memory, after fencing the region if it is busy. It is mapped for as long as the object
  // lives. A forked child gets its own copy.
  absl::StatusOr<std::span<char>> Bytes(const CallOptions& options = {}) const;

 private:
  HostRegion(Region region, std::shared_ptr<char> memory);

  std::shared_ptr<char> memory_;
};

}  // namespace attnd::client
