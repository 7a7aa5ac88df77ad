// The server's memory for the tensors of a channel whose client shares none.
#pragma once

#include <memory>
#include <span>

#include "server/rpc/channels/terms.h"

namespace attnd::rpc {

// It is a region of the channel's lease until it is destroyed: on the device where the transport
// reaches that, and otherwise on the host.
class ChannelBuffer {
 public:
  static absl::StatusOr<std::unique_ptr<ChannelBuffer>> Make(const ChannelTerms& terms,
                                                             const v1::ChannelBuffer& wanted);
  ChannelBuffer(const ChannelTerms& terms, std::shared_ptr<store::Region> region)
      : terms_(terms), region_(std::move(region)) {}
  ~ChannelBuffer();

  const store::Region& region() const { return *region_; }
  std::span<char> memory() const;
  // From the start of `out` to the end of the last output. They must have been validated.
  absl::StatusOr<std::span<const char>> OutputsOf(const v1::RegionUse& regions) const;

 private:
  const ChannelTerms& terms_;
  const std::shared_ptr<store::Region> region_;
};

}  // namespace attnd::rpc
