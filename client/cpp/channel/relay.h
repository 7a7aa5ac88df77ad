// Stands in for a server that cannot see a GPU's flags. A thread takes each layer that the stream
// posts, and runs it on a channel for the host.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "client/cpp/channel/peer.h"

namespace attnd::client {

// The thread makes no call to CUDA, which might wait for the very stream that waits for it. So the
// tensors pass through pinned memory.
class Relay final : public Peer {
 public:
  static absl::StatusOr<std::unique_ptr<Relay>> Open(int gpu, Channel onward);
  Relay(int gpu, Channel onward, std::shared_ptr<dataplane::Flags> flags);
  ~Relay() override;

  Transport transport() const override { return onward_.transport(); }
  std::shared_ptr<dataplane::Flags> flags() const override { return flags_; }
  absl::StatusOr<Area> NewArea(int64_t bytes, const Budget& budget) override;
  absl::StatusOr<bool> Begin(const Batch& batch, int64_t layer_bytes,
                             const Budget& budget) override;
  absl::StatusOr<v1::Execution> End(bool commit, const Budget& budget) override;
  absl::Status Describe(const v1::ChannelRequest& request, int64_t width,
                        const Budget& budget) override;

 private:
  void Work(const std::stop_token& closing);
  absl::Status AwaitPost(uint32_t tag) const;
  absl::Status Forward(v1::ChannelRequest& request, int64_t width);

  const int gpu_;
  const std::shared_ptr<dataplane::Flags> flags_;
  // These are the thread's while the queue has layers.
  Channel onward_;
  CallOptions options_;
  std::stop_source stop_;
  absl::Status failure_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::pair<v1::ChannelRequest, int64_t>> queue_;  // The first is in progress.
  std::jthread thread_;
};

}  // namespace attnd::client
