// A server on this machine, through shared memory.
#pragma once

#include <thread>

#include "client/cpp/channel/server_peer.h"
#include "dataplane/mailbox.h"

namespace attnd::client {

class MailboxPeer final : public ServerPeer {
 public:
  // For a client on `gpu`, and the server's `device`. It borrows `sharing`. Null if the server
  // shares no memory with this process.
  static absl::StatusOr<std::unique_ptr<MailboxPeer>> Open(Sharing& sharing, int gpu,
                                                           const std::string& device,
                                                           bool server_pages, const Budget& budget);
  MailboxPeer(Sharing& sharing, int gpu, std::string device, bool server_pages)
      : ServerPeer(sharing.lease(), server_pages),
        sharing_(sharing),
        gpu_(gpu),
        device_(std::move(device)) {}

  Transport transport() const override { return Transport::kMemory; }
  std::shared_ptr<dataplane::Flags> flags() const override { return {box_, &box_->flags}; }
  Sharing* sharing() const override { return &sharing_; }
  int shared_gpu() const override { return shared_gpu_.value_or(TensorView::kHost); }

  absl::StatusOr<Area> NewArea(int64_t bytes, const Budget& budget) override;
  absl::Status Describe(const v1::ChannelRequest& request, int64_t width,
                        const Budget& budget) override;
  absl::Status Post(const v1::ChannelRequest& described, int64_t input_bytes,
                    const Budget& budget) override;
  absl::StatusOr<bool> Await(const Budget& budget) override;

 private:
  absl::StatusOr<std::string> Exchange(const v1::ChannelRequest& request,
                                       const Budget& budget) override;
  absl::Status Write(std::string_view bytes, const Budget& budget);
  // Until ready(), or an error if the server closes the channel.
  absl::Status AwaitMail(absl::FunctionRef<bool()> ready, const Budget& budget, bool for_layer);
  // The client's threads may all be waiting for its GPU, so this one ends a wait that the server
  // does not.
  void Watch(const std::stop_token& stop);

  Sharing& sharing_;
  const int gpu_;
  const std::string device_;
  std::optional<int> shared_gpu_;  // Where its first area could be had.
  std::shared_ptr<dataplane::Mailbox> box_;
  uint64_t written_ = 0;
  uint32_t answers_ = 0;
  std::string encoded_;

  std::atomic<uint64_t> asked_ = 0;  // Tells a post from an earlier step's with the same tag.
  std::atomic<double> wait_seconds_ = 0;
  std::jthread watcher_;
};

}  // namespace attnd::client
