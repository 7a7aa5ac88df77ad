// Steps whose layers move with no call, and on a GPU with no wait on the host.
#pragma once

#include <cstdint>
#include <memory>

#include "attnd/client.h"

namespace attnd::client {

// What the steps of all layers share. It crosses the wire once for all that use the same pointer.
using Batch = std::shared_ptr<const v1::StepBatch>;

enum class Transport : uint8_t {
  kAuto,    // The first of these that works, but not UCX for a client that uses TLS or a proxy.
  kMemory,  // Shared with a server on this machine.
  kUcx,     // To a server with --ucx-listen.
  kStream,  // StepStream.
};

struct ChannelOptions {
  int gpu = TensorView::kHost;  // The CUDA ordinal of the layers' tensors.
  Transport transport = Transport::kAuto;
};

// The layers that were posted while a CUDA graph was captured. It keeps the graph's memory alive.
struct Recording;

// Cache::OpenChannel gives one. It has one step at a time, with one layer in flight, so each
// micro-batch needs its own. Not thread-safe.
//
// A step commits as a whole or is undone as a whole, except that slots of a caller's pool stay
// written and pages that have left a window stay free. Any error ends it, and End gives that error
// again. Until End has succeeded, the outputs may hold anything. If End itself gets no answer,
// truncate the sequences to their positions.
class Channel {
 public:
  class State;
  explicit Channel(std::unique_ptr<State> state);
  Channel(Channel&&) noexcept;
  Channel& operator=(Channel&&) noexcept;
  ~Channel();

  // That of the last step, or before the first the best that works. Of shards, the worst.
  Transport transport() const;

  // Takes the batch's sequences and the pages of all layers, or is refused and changes nothing. The
  // timeout also bounds each later wait of either side for the other. On StepStream it only checks:
  // other calls on the sequences do not wait, and a client that dies leaves its layers written.
  //
  // `layer_bytes` is the size of one layer's tensors, outputs included, if that is known. A step
  // that is too large for the channel then goes as Cache::Step sends it, which blocks.
  absl::Status Begin(const Batch& batch, int64_t layer_bytes = 0, const CallOptions& options = {});

  // Hands over a layer, as in Cache::Step but with no `order`. The inputs are in use until Wait. A
  // `batch` serves this layer and the later ones: it may have other masks, but the same new tokens.
  // `select.keep` and `use_selection` work on every transport, and last until the step ends.
  absl::Status Post(const v1::StepRequest& settings, const Tensors& tensors,
                    const Batch& batch = nullptr, const CallOptions& options = {});
  // Completes that layer's outputs. On a GPU, these two only enqueue on the tensors' stream.
  absl::Status Wait(const CallOptions& options = {});
  // Post and Wait.
  absl::Status Run(const v1::StepRequest& settings, const Tensors& tensors,
                   const Batch& batch = nullptr, const CallOptions& options = {});

  // Between steps: gives views of the channel's own memory in place of `tensors`, whose data is not
  // read. A layer that is posted with all of them copies nothing. They are valid while the result
  // lasts, and any other layer overwrites them. FAILED_PRECONDITION on StepStream from the host.
  absl::StatusOr<std::shared_ptr<void>> Place(Tensors& tensors, const CallOptions& options = {});

  // Blocks until the server has run every layer, and commits. It gives the last layer's execution,
  // with the times of all.
  absl::StatusOr<v1::Execution> End(const CallOptions& options = {});
  // Undoes the step, if there is one. After an error, truncate its sequences to their positions.
  absl::Status Abandon();

  // Between these two, capture a graph of Post and Wait, with no step open. The channel cannot grow
  // meanwhile, so give `layer_bytes`, or run a step of that size first.
  absl::Status BeginRecording(int64_t layer_bytes = 0, const CallOptions& options = {});
  absl::StatusOr<std::shared_ptr<const Recording>> EndRecording();
  // Begin, for a step whose layers that graph will post. Replay it once, always on the same stream,
  // and then call End. The batch may take fewer rows than the graph has, and the rest of each
  // output is then undefined.
  absl::Status BeginReplay(const Batch& batch, const std::shared_ptr<const Recording>& recording,
                           const CallOptions& options = {});

 private:
  std::unique_ptr<State> state_;
};

}  // namespace attnd::client
