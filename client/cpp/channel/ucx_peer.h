// A server on another machine, through UCX, for tensors on the host.
#pragma once

#include "client/cpp/channel/server_peer.h"
#include "dataplane/ucx.h"

namespace attnd::client {

class UcxPeer final : public ServerPeer {
 public:
  // For the server's `device`. FAILED_PRECONDITION if UCX does not reach the server.
  static absl::StatusOr<std::unique_ptr<UcxPeer>> Open(const std::shared_ptr<LeaseState>& lease,
                                                       const std::string& device, bool server_pages,
                                                       const Budget& budget);
  UcxPeer(std::shared_ptr<LeaseState> lease, std::string device, bool server_pages)
      : ServerPeer(std::move(lease), server_pages), device_(std::move(device)) {}

  Transport transport() const override { return Transport::kUcx; }
  absl::StatusOr<Area> NewArea(int64_t bytes, const Budget& budget) override;
  absl::Status Describe(const v1::ChannelRequest& /*request*/, int64_t /*width*/,
                        const Budget& /*budget*/) override {
    return absl::OkStatus();
  }
  absl::Status Post(const v1::ChannelRequest& described, int64_t input_bytes,
                    const Budget& budget) override;
  absl::StatusOr<bool> Await(const Budget& budget) override;

 private:
  absl::StatusOr<std::string> Exchange(const v1::ChannelRequest& request,
                                       const Budget& budget) override;
  enum class Until : uint8_t { kSent, kAnswered, kLayerIsBack };
  // Moves bytes.
  absl::Status Pump(Until until, const Budget& budget);

  const std::string device_;
  std::shared_ptr<char> memory_;  // It outlives the link, which may be receiving into it.
  std::unique_ptr<dataplane::UcxLink> link_;
  bool due_ = false;  // A request has not been answered.
  std::string answer_;
};

}  // namespace attnd::client
