#include "attnd/region.h"

#include <utility>

#include "attnd/tensor.h"
#include "client/cpp/state/shared_memory.h"

namespace attnd::client {

Region::Region(const std::shared_ptr<LeaseState>& lease, const v1::Region& region)
    : Leased(lease, Kind::kRegion, region.region()),
      size_(region.size()),
      generations_(lease->connection().regions().Add(region.region())) {}

absl::StatusOr<Region> Region::RegisterCuda(const Lease& lease, const v1::CudaIpc& memory,
                                            int64_t size, const CallOptions& options) {
  return RegisterIpc(lease.state(), memory, size, Budget(options));
}

v1::RegionSlice Region::Slice(int64_t offset, int64_t size) const {
  v1::RegionSlice slice;
  slice.set_region(handle());
  slice.set_offset(offset);
  slice.set_size(size);
  slice.set_generation(generations_->fenced);
  return slice;
}

v1::Tensor Region::TensorAt(int64_t offset, v1::DataType dtype,
                            const std::vector<int64_t>& shape) const {
  // It may wrap, but the server refuses such a shape.
  uint64_t bytes = ElementSize(dtype);
  for (const int64_t size : shape) bytes *= size;
  v1::Tensor tensor = MakeTensor(dtype, shape, "");
  *tensor.mutable_slice() = Slice(offset, static_cast<int64_t>(bytes));
  return tensor;
}

bool Region::busy() const { return generations_->fenced < generations_->wanted; }

absl::Status Region::Settle(const CallOptions& options) const {
  ATTND_TRY(lease()->origin().Check());
  return generations_->Reach(generations_->wanted, lease()->connection(), Budget(options));
}

absl::Status Region::Fence(const CallOptions& options) const {
  ++generations_->wanted;
  return Settle(options);
}

HostRegion::HostRegion(Region region, std::shared_ptr<char> memory)
    : Region(std::move(region)), memory_(std::move(memory)) {}

absl::StatusOr<HostRegion> HostRegion::Create(const Lease& lease, int64_t size,
                                              const CallOptions& options) {
  ATTND_TRY(lease.state()->origin().Check());
  ATTND_ASSIGN(SharedMemory shared, ShareHost(lease.state(), size, Budget(options)));
  CopyOnFork(shared.memory.get(), size);
  return HostRegion(std::move(shared.region), shared.memory);
}

absl::StatusOr<std::span<char>> HostRegion::Bytes(const CallOptions& options) const {
  ATTND_TRY(Settle(options));
  return std::span<char>(memory_.get(), size());
}

}  // namespace attnd::client
