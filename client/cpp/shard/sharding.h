// Partitions a pool and its steps among shards, and joins their results. It calls no server.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"
#include "client/cpp/split/split_step.h"

namespace attnd::client {

// What one shard sees of a batch. It has every sequence, and the caller's handles.
struct ShardBatch {
  v1::StepBatch batch;
  bool used = true;
  // When sharded by key range: the rows of k that it takes, and each sequence's first position
  // there.
  std::vector<Range> rows;
  std::vector<int64_t> origins;
};

// The shards' forms of a batch. They last for all of its layers.
struct DealtBatch {
  Batch whole;
  std::optional<int64_t> masked_chunk;
  std::vector<ShardBatch> parts;
  std::vector<size_t> used;
  std::set<const v1::LayerGroup*> checked;  // Under its pool's mutex.
};

// What one shard gets of a step.
struct ShardStep {
  v1::StepRequest settings;
  Tensors tensors;
  // The memory of those tensors that are not the caller's. Outputs that are here must be merged.
  v1::Tensor k;
  v1::Tensor v;
  v1::Tensor indices;
  v1::Tensor bias;
  v1::AttendResponse result;
};

// Completes the step's outputs from those of the shards that were used.
absl::StatusOr<v1::Execution> JoinShards(std::span<const ShardStep> parts, const Tensors& whole);

struct Sharding {
  bool by_keys() const { return range_tokens > 0; }

  absl::Status Check() const;
  v1::PoolSpec SpecOf(int64_t shard) const;

  // The positions that `shard` holds of a sequence whose keys start on shard `first`.
  Range KeysOf(int64_t shard, int64_t first) const;
  // How many of them are below `length`.
  int64_t LengthOn(int64_t shard, int64_t first, int64_t length) const;
  // `states` has one entry for each shard. A joined length ends at the first key that is missing.
  v1::SequenceState Join(std::span<const v1::SequenceState* const> states, int64_t first) const;

  // Checks the fields that the other functions rely on. Each server checks its own part.
  absl::Status CheckStep(const WholeStep& step) const;
  // The part of that which Deal relies on.
  absl::Status CheckBatch(const v1::StepBatch& batch) const;

  // Each shard counts positions from its own first key. That changes no rule but `chunk`, which
  // becomes a mask where ranges do not start at its edges. Returns the chunk if so.
  std::optional<int64_t> MaskedChunk(const WholeStep& step) const;

  // `firsts` has the first shard of each sequence.
  std::vector<ShardBatch> Deal(const v1::StepBatch& batch, std::span<const int64_t> firsts,
                               std::optional<int64_t> masked_chunk) const;

  // Fills in one shard's part of a step.
  absl::Status Cut(const WholeStep& step, std::span<const ShardBatch> batches, int64_t shard,
                   ShardStep& part) const;

  v1::PoolSpec spec;
  int64_t shards = 0;
  int64_t range_tokens = 0;  // 0 means that the pool is sharded by heads.
};

}  // namespace attnd::client
