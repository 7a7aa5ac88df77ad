// The server's open channels, each with a thread of its own, and the handler of OpenChannel.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "dataplane/ucx.h"
#include "server/rpc/handlers/call.h"
#include "server/telemetry/metrics.h"

namespace attnd::rpc {

// Thread-safe. The destructor closes them all, and waits for that.
class Channels {
 public:
  // `ucx` may be null. A channel's thread polls for `poll` before it sleeps.
  Channels(std::unique_ptr<dataplane::UcxListener> ucx, std::chrono::microseconds poll,
           Seconds stall_limit, telemetry::Metrics& metrics);

  // Starts a channel, which lasts as long as stream.channel. Unless it refuses, `opened` gets the
  // channel's key, or an error.
  absl::Status Open(const Services& services, store::Identity& caller,
                    const v1::OpenChannelRequest& request, StreamState& stream,
                    std::function<void(absl::StatusOr<uint64_t>)> opened);

 private:
  struct Running {
    std::atomic<bool> ended = false;
    std::jthread thread;
  };

  const std::unique_ptr<dataplane::UcxListener> ucx_;
  const std::chrono::microseconds poll_;
  const Seconds stall_limit_;
  const telemetry::ChannelMetrics in_memory_;
  const telemetry::ChannelMetrics over_ucx_;
  std::mutex mutex_;
  std::list<Running> running_;
};

Method OpenChannelMethod();

}  // namespace attnd::rpc
