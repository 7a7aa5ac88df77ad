// What a server is as a peer, whatever carries the requests: the stream that holds the channel
// open, and the numbering of steps.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "client/cpp/channel/peer.h"

namespace attnd::client {

class ServerPeer : public Peer {
 public:
  ~ServerPeer() override;

  bool broken() const override { return broken_; }
  bool repeats_layers() const override { return true; }
  absl::StatusOr<bool> Begin(const Batch& batch, int64_t layer_bytes,
                             const Budget& budget) override;
  absl::StatusOr<v1::Execution> End(bool commit, const Budget& budget) override;

  // Looks whether the channel is still open, with no wait. Any thread may call it.
  absl::Status CheckOpen();
  // Flags::delivered, as it stood when the channel broke if it has.
  uint64_t delivered() const { return broken_ ? delivered_ : flags()->delivered.load(); }

 protected:
  // With `server_pages`, its steps are on a pool whose pages are the server's.
  ServerPeer(std::shared_ptr<LeaseState> lease, bool server_pages)
      : lease_(std::move(lease)), server_pages_(server_pages) {}

  const std::shared_ptr<LeaseState>& lease() const { return lease_; }
  absl::StatusOr<v1::OpenChannelResponse> Open(uint64_t mailbox, const Budget& budget);

  // Sends a request, and gives the bytes of its answer.
  virtual absl::StatusOr<std::string> Exchange(const v1::ChannelRequest& request,
                                               const Budget& budget) = 0;
  absl::StatusOr<v1::ChannelResponse> Ask(const v1::ChannelRequest& request, const Budget& budget);
  static absl::StatusOr<v1::ChannelResponse> Decode(std::string_view answer);

  // Closes the channel, so that the server undoes its step. Returns the first cause. Any thread may
  // call it.
  absl::Status Break(const absl::Status& cause);

  // Waits for ready(). It polls for a while, and otherwise calls sleep(limit) between looks at the
  // budget and the stream. For a layer it polls only around the time that the last one took, since
  // the server's kernel may want this core. An error breaks the channel.
  absl::Status AwaitServer(absl::FunctionRef<bool()> ready,
                           absl::FunctionRef<void(std::chrono::nanoseconds)> sleep,
                           const Budget& budget, bool for_layer);

 private:
  void EndWrite();

  const std::shared_ptr<LeaseState> lease_;
  const bool server_pages_;
  std::optional<std::pair<uint64_t, v1::WriteOrder>>
      write_;  // On a caller's pool, with its handle.
  absl::Duration last_layer_;

  std::atomic<bool> broken_ = false;
  std::mutex mutex_;  // Guards what follows.
  std::unique_ptr<Link> stream_;
  absl::Status cause_;
  uint64_t delivered_ = 0;
};

// For a request's wait_seconds.
inline double WaitSeconds(const Budget& budget) {
  return budget.timeout == absl::InfiniteDuration() ? 0 : absl::ToDoubleSeconds(budget.timeout);
}

}  // namespace attnd::client
