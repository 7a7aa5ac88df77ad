// One cache over several servers.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/client.h"
#include "attnd/pool.h"

namespace attnd::client {

// A pool and a lease on each server, all freed with the object. Each call runs on its servers at
// once, and is "cache lost" if it is so on any of them.
class ShardedPool : public Cache {
 public:
  // Each server holds some of the KV heads of every token. `servers` may be from Client::Servers,
  // and each of them gets all of a group's `pages`.
  static absl::StatusOr<ShardedPool> ByHeads(std::span<const Client> servers,
                                             const v1::PoolSpec& spec,
                                             const CallOptions& options = {});

  // A sequence keeps `range_tokens` keys on one server, as many on the next, and so on, with all
  // the rest on the last. New sequences start on each server in turn. The pages are the servers'.
  static absl::StatusOr<ShardedPool> ByKeys(std::span<const Client> servers,
                                            const v1::PoolSpec& spec, int64_t range_tokens,
                                            const CallOptions& options = {});

  ShardedPool(ShardedPool&&) noexcept;
  ShardedPool& operator=(ShardedPool&&) noexcept;
  ~ShardedPool() override;

  // As StepStream::Step, without `fused` or regions, and so for one thread at a time.
  absl::StatusOr<v1::StepResponse> Step(const v1::StepRequest& request,
                                        const CallOptions& options = {});
  // batch.pool is not read, and there is no `fused` or `select`. The result is that of the slowest
  // server, among those that ran in fp8 or int8 if any did. A step that only some servers took is
  // undone if another refused it. If one did not answer, the error says to truncate.
  absl::StatusOr<v1::Execution> Step(const Batch& batch, const v1::StepRequest& settings,
                                     const Tensors& tensors,
                                     const CallOptions& options = {}) const override;
  // It has a channel to each server. Tensors on a GPU pass through the host's memory.
  absl::StatusOr<Channel> OpenChannel(const ChannelOptions& wanted = {},
                                      const CallOptions& options = {}) const override;

  // These handles mean something to this object only.
  absl::StatusOr<std::vector<uint64_t>> CreateSequences(
      int64_t count, const CallOptions& options = {}) const override;
  absl::StatusOr<std::vector<uint64_t>> Fork(Handles parents,
                                             const CallOptions& options = {}) const override;
  absl::Status Truncate(Handles sequences, std::span<const int64_t> lengths,
                        const CallOptions& options = {}) const override;
  absl::StatusOr<v1::InspectSequencesResponse> Inspect(
      Handles sequences, const CallOptions& options = {}) const override;
  absl::Status Release(Handles sequences, const CallOptions& options = {}) const override;
  void Discard(Handles sequences) const override;

  // In the servers' order: to inspect them, and to read, write or copy a caller's pages.
  std::span<const Pool> shards() const;

 private:
  class State;
  explicit ShardedPool(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace attnd::client
