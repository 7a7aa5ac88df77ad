// Carries steps to a peer: it lays each layer out in an area, describes it, and posts it.
#pragma once

#include <optional>
#include <vector>

#include "client/cpp/channel/carrier.h"
#include "client/cpp/channel/layer_copier.h"
#include "client/cpp/channel/peer.h"
#include "client/cpp/channel/stream_flags.h"
#include "client/cpp/state/staged_tensors.h"

namespace attnd::client {

struct Recording {
  struct Layer {
    v1::ChannelRequest request;
    int64_t width;  // Of `out`.
    decltype(StagedTensors::homes) homes;
  };

  std::vector<Layer> layers;
  int64_t layer_bytes = 0;
  // What the graph has the addresses of.
  Area area;
  std::shared_ptr<dataplane::Flags> flags;
};

class PeerCarrier final : public Carrier {
 public:
  // It borrows `spec`.
  static absl::StatusOr<std::unique_ptr<PeerCarrier>> Open(std::unique_ptr<Peer> peer, int gpu,
                                                           const v1::PoolSpec& spec,
                                                           const Budget& budget);
  PeerCarrier(std::unique_ptr<Peer> peer, int gpu, const v1::PoolSpec& spec);
  ~PeerCarrier() override;

  Transport transport() const override { return peer_->transport(); }
  bool broken() const override { return peer_->broken(); }
  absl::StatusOr<bool> Begin(const Batch& batch, int64_t layer_bytes,
                             const Budget& budget) override;
  absl::Status Post(const PostedLayer& layer, const Budget& budget) override {
    return HandOver(layer, budget, /*stream_waits=*/false);
  }
  absl::Status Run(const PostedLayer& layer, const Budget& budget) override;
  absl::Status Wait(const Budget& budget) override;
  absl::StatusOr<v1::Execution> End(bool commit, const Budget& budget) override;

  // As in Channel.
  absl::StatusOr<std::shared_ptr<void>> Place(Tensors& tensors, const Budget& budget);
  // The same, for a client on a GPU.
  absl::Status BeginRecording(int64_t layer_bytes, const Budget& budget);
  std::shared_ptr<const Recording> EndRecording() { return std::exchange(recording_, nullptr); }
  absl::Status BeginReplay(const Batch& batch, const std::shared_ptr<const Recording>& recording,
                           const Budget& budget);

 private:
  bool on_gpu() const { return gpu_ != TensorView::kHost; }
  absl::Status Grow(int64_t bytes, const Budget& budget);
  absl::StatusOr<bool> Start(const Batch& batch, int64_t layer_bytes, const Budget& budget);
  // Waits for the GPU unless the stream is the last one used, so that only one has the flags.
  absl::Status UseStream(void* stream);
  // Fences the caller's own regions if they are busy, and notes that the step uses them.
  absl::Status Use(const decltype(StagedTensors::homes)& homes, const Budget& budget);
  absl::Status HandOver(const PostedLayer& layer, const Budget& budget, bool stream_waits);
  absl::Status TakeOutputs() const;
  // Makes `request_` and `posted_` those of the layer.
  void Describe(const PostedLayer& layer, StagedTensors placed);

  const int gpu_;
  const v1::PoolSpec& spec_;
  const std::shared_ptr<dataplane::Flags> flags_;
  StreamFlags on_stream_;
  LayerCopier copier_;
  Area area_;
  std::vector<std::shared_ptr<const void>> in_use_;  // Until the step ends.
  std::vector<std::shared_ptr<SharedMemory>> homes_;

  v1::ChannelRequest request_;  // The last one.
  StagedTensors posted_{{}, TensorView::kHost, nullptr};
  // The options and use_selection of that layer, if the next may repeat it.
  std::optional<std::pair<std::string, bool>> repeatable_;
  std::optional<void*> stream_;  // Unless the GPU has left the flags alone since it was waited for.
  bool failed_ = false;          // The last step did, so its posts may still be on their way.
  std::shared_ptr<Recording> recording_;
  const std::unique_ptr<Peer> peer_;  // Last, as it may use the area until it is destroyed.
};

}  // namespace attnd::client
