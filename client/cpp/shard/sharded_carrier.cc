#include "client/cpp/shard/sharded_carrier.h"

#include <algorithm>

#include "client/cpp/channel/stream_carrier.h"

namespace attnd::client {

Transport ShardedCarrier::transport() const {
  return std::ranges::max_element(shards_, {}, &Channel::transport)->transport();
}

// A shard frees the pages that have left a window, and another's refusal could not undo that. By
// heads, all shards have the same pages free.
absl::Status ShardedCarrier::CheckLaterShards(const Budget& budget) const {
  if (!sharding_.by_keys() ||
      std::ranges::none_of(sharding_.spec.groups(), &v1::LayerGroup::has_window_left)) {
    return absl::OkStatus();
  }
  for (size_t i = 1; i < dealt_->used.size(); ++i) {
    const size_t shard = dealt_->used[i];
    ATTND_TRY(StreamCarrier(pools_[shard], pools_[shard].spec()).Check(*BatchOf(shard), budget));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> ShardedCarrier::Begin(const Batch& batch, int64_t layer_bytes,
                                           const Budget& budget) {
  ATTND_TRY(sharding_.CheckBatch(*batch));
  ATTND_ASSIGN(dealt_, deal_(batch, std::nullopt));
  ATTND_TRY(CheckLaterShards(budget));
  // By heads, the largest share may be twice the even one.
  const int64_t own_bytes = sharding_.by_keys() ? layer_bytes : layer_bytes / sharding_.shards * 2;
  for (const size_t shard : dealt_->used) {
    absl::Status begun = shards_[shard].Begin(BatchOf(shard), own_bytes, budget);
    if (begun.ok()) continue;
    End(false, budget).IgnoreError();
    return begun;
  }
  return true;
}

absl::Status ShardedCarrier::Post(const PostedLayer& layer, const Budget& budget) {
  const WholeStep step = {layer.settings, *layer.batch, layer.tensors};
  ATTND_TRY(sharding_.CheckStep(step));
  const std::optional<int64_t> chunk = sharding_.MaskedChunk(step);
  if (layer.new_batch || chunk != dealt_->masked_chunk) {
    ATTND_ASSIGN(auto dealt, deal_(layer.batch, chunk));
    if (dealt->used != dealt_->used) {
      return Refuse("a layer's own batch must have the step's sequences and new tokens");
    }
    dealt_ = std::move(dealt);
  }
  whole_ = layer.tensors;
  parts_ = std::vector<ShardStep>(dealt_->used.size());
  for (size_t i = 0; i < parts_.size(); ++i) {
    const size_t shard = dealt_->used[i];
    ATTND_TRY(sharding_.Cut(step, dealt_->parts, shard, parts_[i]));
    ATTND_TRY(shards_[shard].Post(parts_[i].settings, parts_[i].tensors, BatchOf(shard), budget));
  }
  return absl::OkStatus();
}

absl::Status ShardedCarrier::Wait(const Budget& budget) {
  for (const size_t shard : dealt_->used) ATTND_TRY(shards_[shard].Wait(budget.Left()));
  return JoinShards(parts_, whole_).status();
}

// Every layer has been waited for, so only a shard that is lost now can leave the step on some.
absl::StatusOr<v1::Execution> ShardedCarrier::End(bool commit, const Budget& budget) {
  std::vector<ShardStep> ended;
  absl::Status status;
  for (const size_t shard : dealt_->used) {
    if (!commit || !status.ok()) {
      status = WithUndo(status, shards_[shard].Abandon());
      continue;
    }
    const absl::StatusOr<v1::Execution> execution = shards_[shard].End(budget.Left());
    status = execution.status();
    if (status.ok()) *ended.emplace_back().result.mutable_execution() = *execution;
  }
  if (status.ok()) return commit ? JoinShards(ended, {}) : v1::Execution();
  if (ended.empty()) return status;
  return WithNote(status, "some shards hold the step: truncate its sequences to their positions");
}

}  // namespace attnd::client
