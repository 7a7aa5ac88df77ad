// A small model's cache, and its forward passes by Step calls or on a channel.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "attnd/pool.h"
#include "client/cli/base/failure.h"
#include "tests/support/channels.h"

namespace attnd::test {

using cli::ValueOf;
using client::Channel;
using client::Transport;
using Tokens = std::vector<int64_t>;  // How many each sequence gets in a step.

inline constexpr int kModelLayers = 4;
inline constexpr int64_t kPageSize = 4;

// One group, in bf16.
v1::PoolSpec ModelSpec(v1::PageOwner owner = v1::PAGE_OWNER_SERVER, int64_t pages = 96);
// Moves the last two layers to a copy of the first group, and gives that.
v1::LayerGroup& SplitGroup(v1::PoolSpec& spec);

v1::Tensor RandomTensor(const std::vector<int64_t>& shape, uint32_t seed);

// A tensor with no shape is absent.
struct LayerCall {
  client::Tensors views() const;

  v1::StepRequest settings;
  v1::Tensor q, k, v, out, lse;
  // If set, it makes a batch for this layer and the later ones out of the step's.
  std::function<void(v1::StepBatch&)> own_batch;
};
using Forward = std::vector<LayerCall>;

// Each layer once: causal, batch-invariant, with random inputs and with NaN in out and lse.
Forward RandomForward(const v1::PoolSpec& spec, const Tokens& tokens, uint32_t seed);
// An error that names the first output whose bits differ.
absl::Status CompareOutputs(const Forward& actual, const Forward& expected);

absl::Status RunByCalls(const client::Cache& cache, const client::Batch& batch, Forward& forward);

struct StepOptions {
  int gpu = client::TensorView::kHost;  // The channel's.
  int64_t layer_bytes = 0;
  client::CallOptions call;
};

// From Begin to End. It also expects End to repeat the error of a layer.
absl::Status RunOnChannel(Channel& channel, const client::Batch& batch, Forward& forward,
                          const StepOptions& options = {});

// A cache and its sequences. In a caller's pool, each has an equal share of the pages.
class Model {
 public:
  Model(std::shared_ptr<client::Cache> cache, v1::PoolSpec spec, int sequences = 3);
  Model(const client::Lease& lease, const v1::PoolSpec& spec, int sequences = 3);

  const client::Cache& cache() const { return *cache_; }
  // The pool, or the first of the shards.
  const client::Pool& pool() const { return pools_.front(); }
  const v1::PoolSpec& spec() const { return spec_; }
  const std::vector<uint64_t>& sequences() const { return sequences_; }
  const Tokens& lengths() const { return lengths_; }

  // A caller's block table has at least `table_width` entries for each sequence.
  client::Batch BatchFor(const Tokens& tokens, int64_t table_width = 0) const;
  // Notes that such a step has committed.
  void Advance(const Tokens& tokens);
  // Runs RandomForward by calls, and advances.
  Forward Feed(const Tokens& tokens, uint32_t seed);
  void Fork(size_t parent);
  // Replaces each sequence by a fork, whose write numbers another process can start afresh.
  void HandOver();
  void Truncate(const Tokens& lengths);

  // What the servers say of each layer's lengths, and of the pages that are held and free.
  std::string Lengths() const;
  std::string State() const;
  // Releases the sequences, and returns whether every page is then free.
  bool ReleaseFreesAll();

 private:
  bool server_pages() const { return spec_.owner() == v1::PAGE_OWNER_SERVER; }

  std::shared_ptr<client::Cache> cache_;
  std::span<const client::Pool> pools_;
  v1::PoolSpec spec_;
  std::vector<uint64_t> sequences_;
  Tokens lengths_;
};

}  // namespace attnd::test
