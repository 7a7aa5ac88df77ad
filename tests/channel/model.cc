#include "tests/channel/model.h"

#include <algorithm>
#include <numeric>

#include <gtest/gtest.h>

#include "absl/strings/str_join.h"
#include "attnd/sharded_pool.h"
#include "attnd/tensor.h"
#include "client/cli/bench/measure.h"
#include "kernels/base/status_macros.h"

namespace attnd::test {
namespace {

v1::Tensor Poisoned(v1::DataType dtype, const client::TensorView::Sizes& shape) {
  const int64_t bytes = client::TensorView::Dense(dtype, shape, nullptr).bytes();
  return client::MakeTensor(dtype, {shape.begin(), shape.end()}, std::string(bytes, '\xff'));
}

client::Batch OwnBatch(const LayerCall& layer, const client::Batch& batch) {
  if (!layer.own_batch) return nullptr;
  auto own = std::make_shared<v1::StepBatch>(*batch);
  layer.own_batch(*own);
  return own;
}

std::span<const client::Pool> PoolsOf(const client::Cache& cache) {
  const auto* const sharded = dynamic_cast<const client::ShardedPool*>(&cache);
  if (sharded != nullptr) return sharded->shards();
  return {&dynamic_cast<const client::Pool&>(cache), 1};
}

}  // namespace

v1::PoolSpec ModelSpec(v1::PageOwner owner, int64_t pages) {
  v1::PoolSpec spec;
  spec.set_owner(owner);
  spec.set_dtype(v1::DATA_TYPE_BF16);
  v1::LayerGroup& group = *spec.add_groups();
  for (int layer = 0; layer < kModelLayers; ++layer) group.add_layers(layer);
  group.set_kv_heads(2);
  group.set_key_dim(64);
  group.set_value_dim(64);
  group.set_page_size(kPageSize);
  group.set_pages(pages);
  return spec;
}

v1::LayerGroup& SplitGroup(v1::PoolSpec& spec) {
  v1::LayerGroup& second = *spec.add_groups() = spec.groups(0);
  second.mutable_layers()->erase(second.layers().begin(), second.layers().end() - 2);
  spec.mutable_groups(0)->mutable_layers()->Truncate(kModelLayers - 2);
  return second;
}

v1::Tensor RandomTensor(const std::vector<int64_t>& shape, uint32_t seed) {
  std::mt19937_64 random(seed);
  return cli::RandomNormal(v1::DATA_TYPE_BF16, shape, random);
}

client::Tensors LayerCall::views() const {
  const auto view = [](const v1::Tensor& tensor) {
    return tensor.shape().empty() ? client::TensorView() : client::TensorView::Of(tensor);
  };
  return {view(q), view(k), view(v), view(out), view(lse)};
}

Forward RandomForward(const v1::PoolSpec& spec, const Tokens& tokens, uint32_t seed) {
  const int64_t rows = std::reduce(tokens.begin(), tokens.end());
  uint32_t next_seed = seed * 1000;
  Forward forward;
  for (const v1::LayerGroup& group : spec.groups()) {
    const int64_t heads = 2 * group.kv_heads();
    for (const int64_t number : group.layers()) {
      LayerCall& layer = forward.emplace_back();
      layer.settings.set_layer(number);
      layer.settings.mutable_options()->set_causal(true);
      layer.settings.mutable_options()->set_batch_invariant(true);
      layer.q = RandomTensor({rows, heads, group.key_dim()}, next_seed++);
      layer.k = RandomTensor({rows, group.kv_heads(), group.key_dim()}, next_seed++);
      layer.v = RandomTensor({rows, group.kv_heads(), group.value_dim()}, next_seed++);
      layer.out = Poisoned(v1::DATA_TYPE_BF16, {rows, heads, group.value_dim()});
      if (number % 2 == 1) layer.lse = Poisoned(v1::DATA_TYPE_F32, {rows, heads});
    }
  }
  return forward;
}

absl::Status CompareOutputs(const Forward& actual, const Forward& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    for (const auto& [name, output] :
         {std::pair{"out", &LayerCall::out}, {"lse", &LayerCall::lse}}) {
      if ((actual.at(i).*output).data() == (expected[i].*output).data()) continue;
      return absl::DataLossError(absl::StrCat(name, " of layer ", i, " is not that of Step"));
    }
  }
  return absl::OkStatus();
}

absl::Status RunByCalls(const client::Cache& cache, const client::Batch& batch, Forward& forward) {
  client::Batch current = batch;
  for (const LayerCall& layer : forward) {
    if (layer.own_batch) current = OwnBatch(layer, batch);
    ATTND_TRY(cache.Step(current, layer.settings, layer.views()).status());
  }
  return absl::OkStatus();
}

absl::Status RunOnChannel(Channel& channel, const client::Batch& batch, Forward& forward,
                          const StepOptions& options) {
  std::vector<client::Tensors> views(forward.size());
  std::ranges::transform(forward, views.begin(), &LayerCall::views);
  ATTND_ASSIGN(const PlacedLayers placed, PlacedLayers::On(options.gpu, views));
  ATTND_TRY(channel.Begin(batch, options.layer_bytes, options.call));
  absl::Status ran;
  for (size_t i = 0; ran.ok() && i < forward.size(); ++i) {
    const v1::StepRequest& settings = forward[i].settings;
    const client::Batch own = OwnBatch(forward[i], batch);
    if (i % 2 == 0) {
      ran = channel.Run(settings, placed[i], own, options.call);
    } else {
      ran = channel.Post(settings, placed[i], own, options.call);
      if (ran.ok()) ran = channel.Wait(options.call);
    }
  }
  const absl::Status ended = channel.End(options.call).status();
  if (!ran.ok()) {
    EXPECT_EQ(ended, ran);
  }
  return ended.ok() ? placed.Fetch() : ended;
}

Model::Model(std::shared_ptr<client::Cache> cache, v1::PoolSpec spec, int sequences)
    : cache_(std::move(cache)),
      pools_(PoolsOf(*cache_)),
      spec_(std::move(spec)),
      lengths_(sequences) {
  if (server_pages()) sequences_ = ValueOf(cache_->CreateSequences(sequences));
}

Model::Model(const client::Lease& lease, const v1::PoolSpec& spec, int sequences)
    : Model(std::make_shared<client::Pool>(ValueOf(client::Pool::Create(lease, spec))), spec,
            sequences) {}

client::Batch Model::BatchFor(const Tokens& tokens, int64_t table_width) const {
  const int64_t count = std::ssize(lengths_);
  const int64_t share = spec_.groups(0).pages() / count;
  const int64_t width = std::max(share, table_width);
  auto batch = std::make_shared<v1::StepBatch>();
  batch->set_pool(pool().handle());
  std::vector<int64_t> table(count * width, -1);
  std::vector<int64_t> slots;
  for (int64_t i = 0; i < count; ++i) {
    v1::StepSequence& sequence = *batch->add_sequences();
    sequence.set_queries(tokens.at(i));
    if (server_pages()) {
      sequence.set_sequence(sequences_[i]);
      sequence.set_position(lengths_[i]);
      continue;
    }
    sequence.set_keys(lengths_[i] + tokens[i]);
    std::iota(&table[i * width], &table[i * width] + share, i * share);
    for (int64_t key = lengths_[i]; key < sequence.keys(); ++key) {
      slots.push_back(i * share * kPageSize + key);
    }
  }
  for (int group = 0; !server_pages() && group < spec_.groups_size(); ++group) {
    v1::GroupTables& tables = *batch->add_tables();
    tables.set_group(group);
    *tables.mutable_block_table() = client::FromInts({count, width}, table);
    *tables.mutable_slots() = client::FromInts({std::ssize(slots)}, slots);
  }
  return batch;
}

void Model::Advance(const Tokens& tokens) {
  std::ranges::transform(lengths_, tokens, lengths_.begin(), std::plus());
}

Forward Model::Feed(const Tokens& tokens, uint32_t seed) {
  Forward forward = RandomForward(spec_, tokens, seed);
  cli::Check(RunByCalls(*cache_, BatchFor(tokens), forward));
  Advance(tokens);
  return forward;
}

void Model::Fork(size_t parent) {
  sequences_.push_back(ValueOf(cache_->Fork({&sequences_.at(parent), 1})).at(0));
  lengths_.push_back(lengths_[parent]);
}

void Model::HandOver() {
  cli::Check(cache_->Release(std::exchange(sequences_, ValueOf(cache_->Fork(sequences_)))));
}

void Model::Truncate(const Tokens& lengths) {
  if (server_pages()) cli::Check(cache_->Truncate(sequences_, lengths));
  lengths_ = lengths;
}

std::string Model::Lengths() const {
  if (!server_pages()) return "";
  const v1::InspectSequencesResponse found = ValueOf(cache_->Inspect(sequences_));
  std::string text = "lengths";
  for (const v1::SequenceState& each : found.sequences()) {
    absl::StrAppend(&text, " ", absl::StrJoin(each.lengths(), ","));
  }
  return text;
}

std::string Model::State() const {
  if (!server_pages()) return "";
  std::string text = Lengths() + "; pages";
  const v1::InspectSequencesResponse found = ValueOf(cache_->Inspect(sequences_));
  for (const v1::SequenceState& each : found.sequences()) {
    absl::StrAppend(&text, " ", absl::StrJoin(each.pages(), ","));
  }
  for (const client::Pool& each : pools_) {
    absl::StrAppend(&text, "; free ", absl::StrJoin(ValueOf(each.Inspect()).free_pages(), ","));
  }
  return text;
}

bool Model::ReleaseFreesAll() {
  cli::Check(cache_->Release(std::exchange(sequences_, {})));
  return std::ranges::all_of(pools_, [](const client::Pool& each) {
    return std::ranges::equal(ValueOf(each.Inspect()).free_pages(), each.spec().groups(), {}, {},
                              &v1::LayerGroup::pages);
  });
}

}  // namespace attnd::test
