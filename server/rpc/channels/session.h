// Serves one channel's requests, in order.
#pragma once

#include <memory>
#include <optional>

#include "server/engine/step/open_step.h"
#include "server/rpc/channels/buffer.h"
#include "server/rpc/channels/waiter.h"

namespace attnd::rpc {

// A layer is read, reserved and staged while the client still computes its inputs, and while the
// layer before it runs. No device ever waits for a flag: this thread sees it, and then launches. So
// a client that stalls holds up nothing but its own sequences.
class ChannelSession {
 public:
  // It borrows `terms`.
  ChannelSession(const ChannelTerms& terms, std::unique_ptr<channel::End> end,
                 std::stop_token stop);
  ~ChannelSession();

  // Until the channel closes.
  void Run();

 private:
  struct Layer;

  // An error from these closes the channel.
  absl::Status ReadRequest(v1::ChannelRequest& request);
  absl::Status Serve(v1::ChannelRequest& request);

  absl::Status Begin(v1::ChannelRequest& request);
  absl::Status End(bool undo, v1::ChannelResponse& response);
  absl::Status ReplaceBuffer(const v1::ChannelBuffer& wanted, v1::ChannelResponse& response);

  // These hand the outputs back, or have the device do so.
  absl::Status RunLayer(v1::ChannelRequest& request);
  absl::Status RunCall(const v1::ChannelRequest& request);
  // Makes `last_layer_` the request's.
  absl::Status TakeLayer(v1::ChannelRequest& request);
  absl::StatusOr<std::unique_ptr<Layer>> Prepare(v1::ChannelRequest& request);
  absl::StatusOr<std::span<const char>> OutputsOf(const v1::RegionUse& regions) const;

  // Polls, and meanwhile lands the layer that is running as soon as it has ended.
  bool Poll(absl::FunctionRef<bool()> ready, bool on_stream);
  // The layer has `reserved` bytes of the queue. `before_sleep` is called if polling has not been
  // enough.
  absl::Status AwaitPost(const v1::ChannelRequest& request, int64_t reserved,
                         absl::FunctionRef<void()> before_sleep);
  // Repeats `attempt` while the server's queue is full.
  absl::Status WhileBusy(absl::FunctionRef<absl::Status()> attempt);
  // Waits for the layer that is running, if one is.
  void Land();
  void Count(const engine::Report& report);
  // Undoes the step, and keeps the first error until the client ends it.
  void Fail(const absl::Status& error);
  void Undo();

  const ChannelTerms& terms_;
  const Services& services_;
  const std::stop_token stop_;
  std::unique_ptr<ChannelBuffer> buffer_;  // It outlives the end, which may be receiving into it.
  const std::unique_ptr<channel::End> end_;
  ChannelWaiter waiter_;
  store::Charge request_charge_;

  std::unique_ptr<engine::OpenStep> step_;
  std::shared_ptr<v1::StepRequest> last_layer_;  // Of the step.
  engine::KeptSelection selection_;
  std::unique_ptr<Layer> running_;
  bool on_stream_ = false;  // Its last layer was. Such a client is not waiting for this core.
  absl::Status failure_;
  engine::Report total_;
};

}  // namespace attnd::rpc
