// What is behind a Channel: the order of its calls, and the choice of a carrier for each step.
#pragma once

#include <functional>

#include "client/cpp/channel/peer_carrier.h"
#include "client/cpp/channel/stream_carrier.h"

namespace attnd::client {

// What differs between a pool's channel and a sharded pool's.
struct ChannelSource {
  const Cache& cache;
  const v1::PoolSpec& spec;
  uint64_t pool;  // What batches must name, or 0 if that is not read.
  const Settings& settings;
  // Gives null if StepStream is the best that there is.
  std::function<absl::StatusOr<std::unique_ptr<Carrier>>(const Budget&)> connect;
  // For carriers that can break: given the error, it may find that the cache is lost.
  std::function<absl::Status(const absl::Status&, const Budget&)> diagnose;
};

class Channel::State {
 public:
  static absl::StatusOr<Channel> Open(ChannelSource source, int gpu, const CallOptions& options);
  State(ChannelSource source, int gpu)
      : source_(std::move(source)), gpu_(gpu), stream_(source_.cache, source_.spec) {}

 private:
  friend class Channel;

  Budget BudgetOf(const CallOptions& options) const;
  absl::Status CheckIdle() const;
  absl::Status CheckBegun() const;
  absl::Status CheckBatch(const Batch& batch) const;
  absl::Status CheckLayer(const v1::StepRequest& settings, const Tensors& tensors) const;
  // Connects anew if the last connection has broken, and repeats `begin` if that is why it failed.
  absl::Status WithConnection(const Budget& budget, absl::FunctionRef<absl::Status()> begin);
  absl::StatusOr<PeerCarrier*> Recorder() const;
  using Handover = absl::Status (Carrier::*)(const PostedLayer&, const Budget&);
  absl::Status HandOver(Handover how, const v1::StepRequest& settings, const Tensors& tensors,
                        const Batch& batch, const CallOptions& options);
  // Unless `status` is OK, it undoes the step. Returns the error that the caller is to get.
  absl::Status Conclude(absl::Status status, const Budget& budget);

  const ChannelSource source_;
  const int gpu_;
  const OwningProcess origin_;
  StreamCarrier stream_;
  std::unique_ptr<Carrier> best_;  // May be null.
  Transport transport_ = Transport::kStream;

  Carrier* carrier_ = nullptr;  // Of the open step or recording.
  bool records_ = false;
  bool replays_ = false;
  bool posted_ = false;
  Batch batch_;
  absl::Status failure_;  // Of the last step.
};

// For a client on a GPU: a carrier that relays its layers to `onward`.
absl::StatusOr<std::unique_ptr<Carrier>> RelayTo(absl::StatusOr<Channel> onward, int gpu,
                                                 const v1::PoolSpec& spec, const Budget& budget);

}  // namespace attnd::client
