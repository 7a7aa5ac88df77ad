// What a Pool and a ShardedPool have in common: steps on views, and sequences named by handle.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "attnd/channel.h"

namespace attnd::client {

// Thread-safe, as long as no two calls write the same sequence or page at once.
class Cache {
 public:
  using Handles = std::span<const uint64_t>;

  virtual ~Cache() = default;

  // As Client::Step, on an open stream, and through shared memory where the server allows it.
  // `settings` has the request's fields other than its batch, tensors, want_lse and regions. Only
  // a channel keeps a selection.
  virtual absl::StatusOr<v1::Execution> Step(const Batch& batch, const v1::StepRequest& settings,
                                             const Tensors& tensors,
                                             const CallOptions& options = {}) const = 0;
  // The object must outlive the call.
  void StepAsync(Batch batch, v1::StepRequest settings, Tensors tensors, const CallOptions& options,
                 Completion done) const;

  // The quickest way to step a whole model. This object must outlive the channel, and not be moved.
  virtual absl::StatusOr<Channel> OpenChannel(const ChannelOptions& wanted = {},
                                              const CallOptions& options = {}) const = 0;

  // As in Sequence, but these sequences last until they are released, or the lease ends.
  virtual absl::StatusOr<std::vector<uint64_t>> CreateSequences(
      int64_t count, const CallOptions& options = {}) const = 0;
  virtual absl::StatusOr<std::vector<uint64_t>> Fork(Handles parents,
                                                     const CallOptions& options = {}) const = 0;
  virtual absl::Status Truncate(Handles sequences, std::span<const int64_t> lengths,
                                const CallOptions& options = {}) const = 0;
  virtual absl::StatusOr<v1::InspectSequencesResponse> Inspect(
      Handles sequences, const CallOptions& options = {}) const = 0;
  virtual absl::Status Release(Handles sequences, const CallOptions& options = {}) const = 0;
  // Releases as a destructor does: what gets no answer within a second is freed later.
  virtual void Discard(Handles sequences) const = 0;
};

}  // namespace attnd::client
