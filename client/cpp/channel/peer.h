// Who is told of each layer, and runs it once it is posted: a server, or a thread that stands in
// for one.
#pragma once

#include <memory>

#include "attnd/channel.h"
#include "client/cpp/state/sharing.h"
#include "dataplane/flags.h"

namespace attnd::client {

// Memory that a peer finds tensors in.
struct Area {
  std::shared_ptr<char> memory;
  int64_t bytes = 0;
  v1::RegionSlice region;  // Names its start.
};

// Not thread-safe.
class Peer {
 public:
  virtual ~Peer() = default;

  virtual Transport transport() const = 0;
  virtual bool broken() const { return false; }
  // Whether it takes ChannelRequest.repeat.
  virtual bool repeats_layers() const { return false; }
  // Null if posts travel as messages. For a client on a GPU, they are pinned.
  virtual std::shared_ptr<dataplane::Flags> flags() const { return nullptr; }
  // What has the memory that it can use in place, if anything, and where that must be.
  virtual Sharing* sharing() const { return nullptr; }
  virtual int shared_gpu() const { return TensorView::kHost; }

  // RESOURCE_EXHAUSTED if there is no room. It may end the peer's use of the last one.
  virtual absl::StatusOr<Area> NewArea(int64_t bytes, const Budget& budget) = 0;

  // As in Carrier.
  virtual absl::StatusOr<bool> Begin(const Batch& batch, int64_t layer_bytes,
                                     const Budget& budget) = 0;
  virtual absl::StatusOr<v1::Execution> End(bool commit, const Budget& budget) = 0;

  // `width` is the last dimension of a layer's `out`.
  virtual absl::Status Describe(const v1::ChannelRequest& request, int64_t width,
                                const Budget& budget) = 0;
  // For a client on the host, once the inputs are the first `input_bytes` of the area. A GPU's
  // stream uses the flags instead.
  virtual absl::Status Post(const v1::ChannelRequest& /*described*/, int64_t /*input_bytes*/,
                            const Budget& /*budget*/) {
    return absl::InternalError("only a GPU posts to this peer");
  }
  // Returns false if the step has failed, and End then says why.
  virtual absl::StatusOr<bool> Await(const Budget& /*budget*/) { return false; }
};

}  // namespace attnd::client
