#include "attnd/region.h"

#include <utility>

#include "attnd/tensor.h"
#include "client/cpp/split/parts.h"
#include "client/cpp/state/lease_state.h"
#include "client/cpp/state/region_socket.h"

namespace attnd::client {
namespace {

v1::RegisterRegionRequest RequestFor(const Lease& lease, int64_t size) {
  v1::RegisterRegionRequest request;
  request.set_lease(lease.handle());
  request.set_size(size);
  request.set_request_id(RandomId());
  return request;
}

}  // namespace

Region::Region(const Lease& lease, const v1::Region& region)
    : Leased(StateOf(lease), Kind::kRegion, region.region()),
      size_(region.size()),
      generations_(StateOf(lease)->connection().regions().Add(region.region())) {}

absl::StatusOr<Region> Region::RegisterCuda(const Lease& lease, const v1::CudaIpc& memory,
                                            int64_t size, const CallOptions& options) {
  v1::RegisterRegionRequest request = RequestFor(lease, size);
  *request.mutable_cuda() = memory;
  const auto region =
      StateOf(lease)->connection().Call<v1::Region>("RegisterRegion", request, Budget(options));
  if (!region.ok()) return region.status();
  return Region(lease, *region);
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
  if (absl::Status status = lease()->origin().Check(); !status.ok()) return status;
  return generations_->Reach(generations_->wanted, lease()->connection(), Budget(options));
}

absl::Status Region::Fence(const CallOptions& options) const {
  ++generations_->wanted;
  return Settle(options);
}

HostRegion::HostRegion(const Lease& lease, const v1::Region& region, std::shared_ptr<char> memory)
    : Region(lease, region), memory_(std::move(memory)) {}

absl::StatusOr<HostRegion> HostRegion::Create(const Lease& lease, int64_t size,
                                              const CallOptions& options) {
  if (size < 1) return Refuse("size is ", size, ", but must be at least 1");
  const Budget budget(options);
  const auto status = StateOf(lease)->connection().Call<v1::GetStatusResponse>(
      "GetStatus", v1::GetStatusRequest(), budget);
  if (!status.ok()) return status.status();
  const std::string& path = status->regions().socket();
  if (path.empty()) {
    return absl::FailedPreconditionError(
        "host regions are off: the server was started without --region-socket");
  }
  v1::RegisterRegionRequest request = RequestFor(lease, size);
  request.set_region_key(StateOf(lease)->region_key());
  absl::StatusOr<SharedMemory> shared = ShareMemory(path, request, budget);
  if (!shared.ok()) return shared.status();
  shared->region.set_size(size);
  return HostRegion(lease, shared->region, std::move(shared->memory));
}

absl::StatusOr<std::span<char>> HostRegion::Bytes(const CallOptions& options) const {
  if (absl::Status status = Settle(options); !status.ok()) return status;
  return std::span<char>(memory_.get(), size());
}

}  // namespace attnd::client
