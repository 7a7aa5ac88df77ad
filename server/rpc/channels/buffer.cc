#include "server/rpc/channels/buffer.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace attnd::rpc {
namespace {

// Memory that counts against a device's pools.
class ChargedBuffer final : public Buffer {
 public:
  ChargedBuffer(store::Charge charge, std::unique_ptr<Buffer> buffer)
      : charge_(std::move(charge)), buffer_(std::move(buffer)) {}
  void* data() const override { return buffer_->data(); }

 private:
  const store::Charge charge_;
  const std::unique_ptr<Buffer> buffer_;
};

absl::StatusOr<store::RegionMemory> AllocateOnDevice(const ChannelTerms& terms,
                                                     const v1::ChannelBuffer& wanted) {
  store::RegionMemory memory{.size = wanted.bytes(), .device = wanted.device()};
  const auto allocate = [&](store::DeviceQuota& target) -> absl::StatusOr<store::Handle> {
    store::Charge charge(terms.caller.Within(target.pool_bytes));
    ATTND_TRY(charge.Add(memory.size));
    ATTND_ASSIGN(auto buffer, target.device->Allocate(memory.size));
    memory.buffer = std::make_unique<ChargedBuffer>(std::move(charge), std::move(buffer));
    return 0;
  };
  store::Quotas& quotas = terms.services.engine.store().quotas();
  ATTND_TRY(
      quotas.OnSomeDevice(wanted.device(), &store::DeviceQuota::pool_bytes, allocate).status());
  return memory;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChannelBuffer>> ChannelBuffer::Make(
    const ChannelTerms& terms, const v1::ChannelBuffer& wanted) {
  ATTND_TRY(InRange("buffer.bytes", wanted.bytes(), 1, store::kMaxRegionSize));
  const auto allocate = [&]() -> absl::StatusOr<store::RegionMemory> {
    if (terms.reaches_cuda && wanted.device().starts_with("cuda:")) {
      if (auto on_device = AllocateOnDevice(terms, wanted); on_device.ok()) return on_device;
    }
    return store::MapZeros(wanted.bytes());
  };
  ATTND_ASSIGN(auto region, terms.services.engine.store().regions().Add(
                                {terms.caller, terms.lease_handle, 0, "OpenChannel"}, allocate));
  return std::make_unique<ChannelBuffer>(terms, std::move(region));
}

ChannelBuffer::~ChannelBuffer() {
  terms_.services.engine.store().regions().Unregister(terms_.caller, region_->handle);
}

std::span<char> ChannelBuffer::memory() const {
  const store::RegionMemory& own = region_->memory();
  return {static_cast<char*>(own.buffer->data()), static_cast<size_t>(own.size)};
}

absl::StatusOr<std::span<const char>> ChannelBuffer::OutputsOf(const v1::RegionUse& regions) const {
  if (!regions.has_out()) return std::span<const char>();
  const v1::RegionSlice& out = regions.out();
  const v1::RegionSlice& last = regions.has_lse() ? regions.lse() : out;
  if (out.region() != region_->handle || last.region() != region_->handle ||
      last.offset() < out.offset()) {
    return Invalid("regions.out, and then regions.lse, must lie in the channel's buffer");
  }
  return memory().subspan(out.offset(), last.offset() + last.size() - out.offset());
}

}  // namespace attnd::rpc
