#include "client/cli/bench/shared_buffer.h"

#include <algorithm>
#include <string>

#include "client/cli/base/failure.h"
#include "client/cpp/base/cuda.h"

namespace attnd::cli {

int FindGpu(const v1::Device& wanted) {
  if (wanted.uuid().empty()) throw Failure("the server's device ", wanted.name(), " is not a GPU");
  for (int gpu = 0;; ++gpu) {
    const absl::StatusOr<bool> same = client::cuda::HasUuid(gpu, wanted.uuid());
    if (same.value_or(false)) return gpu;
    if (same.ok()) continue;
    throw Failure("this process cannot see the server's ", wanted.name(), ", UUID ", wanted.uuid(),
                  gpu == 0 ? ": " + std::string(same.status().message()) : "");
  }
}

client::TensorView SharedBuffer::At(const v1::RegionSlice& slice) const {
  if (slice.offset() < 0 || slice.size() < 0 || slice.size() > used_ - slice.offset()) {
    throw Failure("the server answered with a tensor that is not in the region");
  }
  auto view =
      client::BytesView({shared_.memory.get() + slice.offset(), static_cast<size_t>(slice.size())});
  view.gpu = shared_.gpu;
  return view;
}

v1::RegionSlice SharedBuffer::Reserve(int64_t size) {
  const int64_t offset = (used_ + kAlignment - 1) / kAlignment * kAlignment;
  if (offset + size > region().size()) throw Failure("the region has no room for ", size, " bytes");
  used_ = offset + size;
  return region().Slice(offset, size);
}

void SharedBuffer::Place(v1::Tensor& tensor) {
  const v1::RegionSlice slice = Reserve(std::ssize(tensor.data()));
  Check(client::Copy(client::BytesView(tensor.data()), At(slice)));
  *tensor.mutable_slice() = slice;
}

void SharedBuffer::Spoil(const v1::RegionSlice& slice) {
  Check(client::Copy(client::BytesView(std::string(slice.size(), '\xff')), At(slice)));
}

v1::Tensor SharedBuffer::Fetch(v1::Tensor tensor) const {
  const client::TensorView stored = At(tensor.slice());
  tensor.set_data(std::string(stored.bytes(), 0));
  Check(client::Copy(stored, client::BytesView(tensor.data())));
  return tensor;
}

v1::Tensor SharedBuffer::Take(const v1::Tensor& tensor) {
  v1::Tensor fetched = Fetch(tensor);
  Spoil(tensor.slice());
  return fetched;
}

std::unique_ptr<SharedBuffer> Share(const Session& session, const client::Lease& lease,
                                    const v1::Device& device, Transport transport,
                                    const std::vector<v1::Tensor*>& inputs, int64_t output_bytes,
                                    v1::RegionUse& use) {
  if (transport == Transport::kInline) return nullptr;
  int64_t bytes = output_bytes;
  for (const v1::Tensor* input : inputs) {
    bytes += std::ssize(input->data()) + SharedBuffer::kAlignment;
  }
  const client::Budget budget(session.call);
  auto buffer = std::make_unique<SharedBuffer>(
      ValueOf(transport == Transport::kGpuRegion
                  ? client::ShareGpu(lease.state(), FindGpu(device), device.name(), bytes, budget)
                  : client::ShareHost(lease.state(), bytes, client::Inherit::kShared, budget)));
  for (v1::Tensor* input : inputs) buffer->Place(*input);
  *use.mutable_out() = buffer->Reserve(output_bytes);
  return buffer;
}

}  // namespace attnd::cli
