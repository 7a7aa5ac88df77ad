#include "client/cli/bench/shared_buffer.h"

#include <algorithm>
#include <string>

#include "client/cli/base/failure.h"

namespace attnd::cli {

SharedBuffer::SharedBuffer(const client::Lease& lease, std::unique_ptr<GpuBuffer> gpu,
                           int64_t bytes, const client::CallOptions& options)
    : gpu_(std::move(gpu)) {
  if (gpu_ == nullptr) {
    host_ = std::make_unique<client::HostRegion>(
        ValueOf(client::HostRegion::Create(lease, bytes, options)));
    return;
  }
  registered_ = std::make_unique<client::Region>(
      ValueOf(client::Region::RegisterCuda(lease, gpu_->ipc(), bytes, options)));
}

v1::RegionSlice SharedBuffer::Reserve(int64_t size) {
  const int64_t offset = (used_ + kAlignment - 1) / kAlignment * kAlignment;
  if (offset + size > region().size()) throw Failure("the region has no room for ", size, " bytes");
  used_ = offset + size;
  return region().Slice(offset, size);
}

void SharedBuffer::Place(v1::Tensor& tensor) {
  const v1::RegionSlice slice = Reserve(std::ssize(tensor.data()));
  Write(slice.offset(), tensor.data());
  *tensor.mutable_slice() = slice;
}

void SharedBuffer::Spoil(const v1::RegionSlice& slice) {
  Write(slice.offset(), std::string(slice.size(), '\xff'));
}

v1::Tensor SharedBuffer::Fetch(v1::Tensor tensor) const {
  const int64_t offset = tensor.slice().offset();
  const int64_t size = tensor.slice().size();
  if (!tensor.has_slice() || offset < 0 || size < 0 || size > used_ - offset) {
    throw Failure("the server answered with a tensor that is not in the region");
  }
  tensor.set_data(host_ ? std::string(ValueOf(host_->Bytes()).data() + offset, size)
                        : gpu_->Read(offset, size));
  return tensor;
}

v1::Tensor SharedBuffer::Take(const v1::Tensor& tensor) {
  v1::Tensor fetched = Fetch(tensor);
  Spoil(tensor.slice());
  return fetched;
}

void SharedBuffer::Write(int64_t offset, std::string_view bytes) {
  if (gpu_) return gpu_->Write(offset, bytes);
  std::ranges::copy(bytes, ValueOf(host_->Bytes()).begin() + offset);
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
  auto buffer = std::make_unique<SharedBuffer>(
      lease,
      transport == Transport::kGpuRegion ? std::make_unique<GpuBuffer>(device, bytes) : nullptr,
      bytes, session.call);
  for (v1::Tensor* input : inputs) buffer->Place(*input);
  *use.mutable_out() = buffer->Reserve(output_bytes);
  return buffer;
}

}  // namespace attnd::cli
