// Carries a sharded pool's steps on a channel to each shard, for tensors on the host.
#pragma once

#include <functional>
#include <vector>

#include "attnd/pool.h"
#include "client/cpp/channel/carrier.h"
#include "client/cpp/shard/sharding.h"

namespace attnd::client {

class ShardedCarrier final : public Carrier {
 public:
  // Gives the shards' forms of a batch, for a result of Sharding::MaskedChunk.
  using Deal = std::function<absl::StatusOr<std::shared_ptr<DealtBatch>>(const Batch&,
                                                                         std::optional<int64_t>)>;

  // It borrows `sharding` and `pools`.
  ShardedCarrier(const Sharding& sharding, std::span<const Pool> pools, Deal deal,
                 std::vector<Channel> shards)
      : sharding_(sharding), pools_(pools), deal_(std::move(deal)), shards_(std::move(shards)) {}

  Transport transport() const override;
  absl::StatusOr<bool> Begin(const Batch& batch, int64_t layer_bytes,
                             const Budget& budget) override;
  absl::Status Post(const PostedLayer& layer, const Budget& budget) override;
  absl::Status Wait(const Budget& budget) override;
  absl::StatusOr<v1::Execution> End(bool commit, const Budget& budget) override;

 private:
  Batch BatchOf(size_t shard) const { return {dealt_, &dealt_->parts[shard].batch}; }
  absl::Status CheckLaterShards(const Budget& budget) const;

  const Sharding& sharding_;
  const std::span<const Pool> pools_;
  const Deal deal_;
  std::shared_ptr<DealtBatch> dealt_;
  // Of the layer in flight.
  Tensors whole_;
  std::vector<ShardStep> parts_;
  std::vector<Channel> shards_;  // Last, as they may be writing to the parts.
};

}  // namespace attnd::client
