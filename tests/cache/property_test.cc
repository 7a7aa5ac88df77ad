// Random calls on sequences, against a model that keeps each sequence's tokens in plain vectors.
#include <map>
#include <random>

#include "attnd/tensor.h"
#include "kernels/api/elements.h"
#include "server/rpc/convert/enums.h"
#include "tests/rig/rig.h"
#include "tests/support/machine.h"

namespace attnd::test {
namespace {

constexpr int kLayers = 4;
constexpr int kQueryHeads = 4;

struct ModelLayer {
  std::vector<float> k;  // As stored, times the scale.
  std::vector<float> v;
  int32_t length = 0;
};

struct ModelSequence {
  std::array<ModelLayer, kLayers> layers;
  uint64_t number = 0;
  int32_t floor = 0;  // The shortest length but 0 that a truncate is promised to reach.

  int32_t shortest() const { return std::ranges::min(layers, {}, &ModelLayer::length).length; }
  int32_t longest() const { return std::ranges::max(layers, {}, &ModelLayer::length).length; }
};

// How a group keeps its pages.
struct Storage {
  DType type;
  bool by_token = false;

  // What the model holds must be exact in it.
  DType step_type() const {
    if (!IsQuantized(type)) return type;
    return by_token ? DType::kF32 : DType::kBF16;
  }
};
using Storages = std::array<Storage, 2>;

// Layers 0 and 2 see everything. Layers 1 and 3 have a window, and keep V in K.
class Walk {
 public:
  Walk(Rig& rig, const Storages& stored, uint32_t seed)
      : rig_(rig), random_(seed), stored_(stored) {
    spec_ = FromText<v1::PoolSpec>(Substitute(
        "owner: PAGE_OWNER_SERVER "
        "groups { layers: [2, 0] kv_heads: 2 key_dim: 16 value_dim: 32 page_size: $0 pages: $1 }"
        "groups { layers: [1, 3] kv_heads: 1 key_dim: 32 value_dim: 16 v_in_k: true page_size: $2 "
        "         pages: 60 window_left: $3 rewind_tokens: $4 }",
        1 + UpTo(6), 25 + UpTo(20), 1 + UpTo(3), UpTo(9), UpTo(3)));
    spec_.set_dtype(rpc::ToWire(rpc::kPoolDTypes, stored[0].type));
    if (stored[1].type != stored[0].type) {
      spec_.mutable_groups(1)->set_dtype(rpc::ToWire(rpc::kPoolDTypes, stored[1].type));
    }
    constexpr std::array kScales = {
        "key_scales: [0.03125, 0.0625, 0.125, 0.25] value_scales: [0.5, 0.25, 0.125, 0.0625]",
        "key_scales: [0.0625, 0.03125]"};
    for (const int group : {0, 1}) {
      if (!IsQuantized(stored[group].type) || stored[group].by_token) continue;
      MergeText(kScales[group], *spec_.mutable_groups(group));
    }
    pool_ = rig.CreatePool(rig.lease, spec_.DebugString());
  }

  void Act() {
    const int choice = UpTo(19);
    if (model_.empty() || (choice == 0 && model_.size() < 6)) {
      model_[rig_.CreateSequence(rig_.lease, pool_)];
    } else if (choice <= 3 && model_.size() < 6) {
      const uint64_t parent = Pick();
      (model_[rig_.Fork(rig_.lease, parent)] = model_[parent]).number = 0;
    } else if (choice <= 5) {
      Release(Pick());
    } else if (choice <= 8) {
      Truncate(Pick());
    } else {
      StepSome();
    }
    for (const auto& [handle, sequence] : model_) {
      const v1::SequenceState state = rig_.InspectSequence(handle);
      ASSERT_EQ(state.write_number(), sequence.number);
      for (int i = 0; i < kLayers; ++i) ASSERT_EQ(state.lengths(i), sequence.layers[i].length);
    }
  }

  void End() {
    while (!model_.empty()) Release(Pick());
    const v1::Pool pool = rig_.InspectPool(pool_);
    EXPECT_THAT(pool.free_pages(),
                testing::ElementsAre(spec_.groups(0).pages(), spec_.groups(1).pages()));
    EXPECT_EQ(pool.sequences(), 0);
  }

  int compared = 0;
  int refused_as_full = 0;

 private:
  int32_t UpTo(int32_t most) { return static_cast<int32_t>(random_() % (most + 1)); }
  // By age, so that the walk does not depend on the server's random handles.
  uint64_t Pick() { return Live()[UpTo(static_cast<int32_t>(model_.size()) - 1)]; }
  const std::vector<uint64_t>& Live() {
    std::erase_if(ages_, [&](uint64_t handle) { return !model_.contains(handle); });
    for (const auto& [handle, sequence] : model_) {
      if (std::ranges::count(ages_, handle) == 0) ages_.push_back(handle);
    }
    return ages_;
  }

  void Release(uint64_t handle) {
    ASSERT_OK(rig_.Try("ReleaseSequences", Substitute("sequences: $0", handle)));
    model_.erase(handle);
  }

  void Truncate(uint64_t handle) {
    ModelSequence& sequence = model_[handle];
    const int32_t length = UpTo(7) == 0 ? 0 : std::max(0, sequence.shortest() - UpTo(6));
    const absl::Status status = rig_.Truncate(handle, length, ++number_);
    if (length != 0 && length < sequence.floor && absl::IsFailedPrecondition(status)) return;
    ASSERT_OK(status);
    if (UpTo(2) == 0) {
      ASSERT_OK(rig_.Truncate(handle, length, number_));
    }
    sequence.number = number_;
    sequence.floor = std::min(sequence.floor, length);
    for (int i = 0; i < kLayers; ++i) {
      const v1::LayerGroup& group = spec_.groups(i % 2);
      sequence.layers[i].length = length;
      sequence.layers[i].k.resize(length * group.kv_heads() * group.key_dim());
      sequence.layers[i].v.resize(group.v_in_k() ? 0
                                                 : length * group.kv_heads() * group.value_dim());
    }
  }

  v1::Tensor Draw(int layer, int64_t rows, int64_t heads, int64_t dim) {
    std::vector<float> values(rows * heads * dim);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return client::FromFloats(rpc::ToWire(rpc::kDTypes, stored_[layer % 2].step_type()),
                              {rows, heads, dim}, values);
  }

  // Steps some of the sequences whose layers are level, through all layers or only the first few.
  void StepSome() {
    v1::StepBatch batch;
    batch.set_pool(pool_);
    int64_t queries = 0;
    int64_t appended = 0;
    for (const uint64_t handle : Live()) {
      const ModelSequence& sequence = model_[handle];
      if (sequence.shortest() != sequence.longest() || UpTo(3) == 0) continue;
      v1::StepSequence& added = *batch.add_sequences();
      added.set_sequence(handle);
      added.set_position(sequence.shortest());
      added.set_appended(UpTo(4) == 0 ? UpTo(14) : 1);
      added.set_queries(UpTo(4) == 0 ? UpTo(static_cast<int32_t>(added.appended()))
                                     : added.appended());
      queries += added.queries();
      appended += added.appended();
    }
    std::optional<StepStream> stream;
    if (UpTo(1) == 0) stream.emplace(rig_.channel(), Login());
    const int layers = UpTo(9) == 0 ? UpTo(kLayers) : kLayers;
    for (int layer = 0; layer < layers; ++layer) {
      const v1::LayerGroup& group = spec_.groups(layer % 2);
      auto request = FromText<v1::StepRequest>(
          Substitute("layer: $0 order { number: $1 } options { causal: true } want_lse: true",
                     layer, ++number_));
      *request.mutable_q() = Draw(layer, queries, kQueryHeads, group.key_dim());
      *request.mutable_k() = Draw(layer, appended, group.kv_heads(), group.key_dim());
      if (!group.v_in_k())
        *request.mutable_v() = Draw(layer, appended, group.kv_heads(), group.value_dim());
      if (!stream || layer == 0) *request.mutable_batch() = batch;
      const auto send = [&] { return stream ? stream->Step(request) : rig_.Step(request); };

      const std::string before = rig_.InspectPool(pool_).SerializeAsString();
      const StepResult result = send();
      if (absl::IsResourceExhausted(result.status())) {
        ASSERT_EQ(rig_.InspectPool(pool_).SerializeAsString(), before);
        ++refused_as_full;
        return;
      }
      ASSERT_OK(result.status());
      Append(batch, request);
      ASSERT_OK(Compare(batch, request, *result));
      if (UpTo(3) != 0) continue;
      *request.mutable_k() = Draw(layer, appended, group.kv_heads(), group.key_dim());
      ASSERT_OK(Compare(batch, request, send().value()));
    }
  }

  // Adds rows [first, first + count) of `tensor` to `history`, rounded as the pool stores them.
  static void Keep(const Storage& stored, const v1::Tensor& tensor, int64_t first, int64_t count,
                   const float* scales, std::vector<float>& history) {
    const int64_t heads = tensor.shape(1);
    const int64_t dim = tensor.shape(2);
    for (int64_t vector = first * heads; vector < (first + count) * heads; ++vector) {
      const std::vector<float> values = client::ToFloats(tensor, vector * dim, dim);
      float scale = scales == nullptr ? 1 : scales[vector % heads];
      if (stored.by_token) {
        const auto [low, high] = std::ranges::minmax(values);
        scale = std::max(-low, high) / (stored.type == DType::kFp8 ? 448.0F : 127.0F);
      }
      for (const float value : values) {
        float element = 0;
        StoreElement(stored.type, &element, 0, value / scale);
        history.push_back(LoadElement(stored.type, &element, 0) * scale);
      }
    }
  }

  void Append(const v1::StepBatch& batch, const v1::StepRequest& request) {
    const v1::LayerGroup& group = spec_.groups(static_cast<int>(request.layer() % 2));
    const int64_t offset = (group.layers(0) == request.layer() ? 0 : 1) * group.kv_heads();
    const auto scales = [&](const auto& all) {
      return all.empty() ? nullptr : all.data() + offset;
    };
    const Storage& stored = stored_[request.layer() % 2];
    int64_t row = 0;
    for (const v1::StepSequence& each : batch.sequences()) {
      if (each.appended() == 0) continue;
      ModelSequence& sequence = model_[each.sequence()];
      ModelLayer& layer = sequence.layers[request.layer()];
      Keep(stored, request.k(), row, each.appended(), scales(group.key_scales()), layer.k);
      if (!group.v_in_k())
        Keep(stored, request.v(), row, each.appended(), scales(group.value_scales()), layer.v);
      layer.length += static_cast<int32_t>(each.appended());
      sequence.number = request.order().number();
      sequence.floor = std::max<int32_t>(
          sequence.floor, static_cast<int32_t>(each.position() - spec_.groups(1).rewind_tokens()));
      row += each.appended();
    }
  }

  absl::Status Compare(const v1::StepBatch& batch, const v1::StepRequest& request,
                       const v1::StepResponse& response) {
    const v1::LayerGroup& group = spec_.groups(static_cast<int>(request.layer() % 2));
    const DType dtype = stored_[request.layer() % 2].step_type();
    Problem problem = MakeProblem(dtype, static_cast<int32_t>(group.key_dim()), {}, kQueryHeads,
                                  static_cast<int32_t>(group.kv_heads()));
    problem.value_dim = static_cast<int32_t>(group.value_dim());
    problem.v_in_k = group.v_in_k();
    problem.rules.causal = true;
    if (group.has_window_left()) problem.rules.window_left = group.window_left();
    std::vector<float> k;
    std::vector<float> v;
    for (const v1::StepSequence& each : batch.sequences()) {
      const ModelLayer& layer = model_[each.sequence()].layers[request.layer()];
      problem.Append(static_cast<int32_t>(each.queries()), layer.length);
      k.insert(k.end(), layer.k.begin(), layer.k.end());
      v.insert(v.end(), layer.v.begin(), layer.v.end());
    }
    Sample sample(problem, 0);
    for (size_t i = 0; i < k.size(); ++i) StoreElement(dtype, sample.k.data(), i, k[i]);
    for (size_t i = 0; i < v.size(); ++i) StoreElement(dtype, sample.v.data(), i, v[i]);
    sample.q.assign(request.q().data().begin(), request.q().data().end());
    v1::AttendResponse outputs;
    *outputs.mutable_out() = response.out();
    *outputs.mutable_lse() = response.lse();
    TakeOutputs(outputs, sample);
    ++compared;
    return reference::Compare(sample);
  }

  Rig& rig_;
  std::mt19937 random_;
  const Storages stored_;
  v1::PoolSpec spec_;
  uint64_t pool_ = 0;
  uint64_t number_ = 0;
  std::map<uint64_t, ModelSequence> model_;
  std::vector<uint64_t> ages_;
};

constexpr std::array kMixed = {Storages{{{DType::kFp8, true}, {DType::kF16}}},
                               Storages{{{DType::kInt8, true}, {DType::kFp8, true}}},
                               Storages{{{DType::kFp8}, {DType::kInt8, true}}}};

// The walks run side by side, so that their steps also meet in launches.
TEST(Property, RandomCallsAgreeWithAPlainModel) {
  Rig rig;
  std::atomic<int> compared = 0;
  std::atomic<int> refused_as_full = 0;
  const auto walk_some = [&](const Storages& stored, uint32_t first_seed) {
    for (uint32_t seed = first_seed; seed < 16; seed += 8) {
      SCOPED_TRACE(Substitute("seed $0", seed));
      Walk walk(rig, stored, seed);
      for (int i = 0; i < 150 && !testing::Test::HasFailure(); ++i) walk.Act();
      walk.End();
      compared += walk.compared;
      refused_as_full += walk.refused_as_full;
    }
  };
  std::vector<std::future<void>> walks;
  for (const DType stored : {DType::kF32, DType::kF16, DType::kBF16, DType::kFp8, DType::kInt8}) {
    walks.push_back(
        std::async(std::launch::async, walk_some, Storages{{{stored}, {stored}}}, walks.size()));
  }
  for (const Storages& mixed : kMixed) {
    walks.push_back(std::async(std::launch::async, walk_some, mixed, walks.size()));
  }
  for (std::future<void>& walk : walks) walk.get();
  EXPECT_GT(compared, 2000);
  EXPECT_GT(refused_as_full, 0);
}

// Pools of different sizes keep their heads apart, and their steps share launches.
TEST(Property, RandomCallsAgreeOnAMachineWithSeveralHomes) {
  const OtherMachine machine("numa:2 l3:2 core:1 pu:1");
  Rig rig;
  if (rig.engine->workers()[0]->device().topology.homes() == 1) GTEST_SKIP() << "one home";
  const auto walk = [&](const Storages& stored, uint32_t seed) {
    Walk walk(rig, stored, seed);
    for (int i = 0; i < 150 && !testing::Test::HasFailure(); ++i) walk.Act();
    walk.End();
    return walk.compared;
  };
  std::vector<std::future<int>> walks;
  for (const DType stored : {DType::kF32, DType::kF32, DType::kF32, DType::kInt8}) {
    walks.push_back(
        std::async(std::launch::async, walk, Storages{{{stored}, {stored}}}, walks.size()));
  }
  walks.push_back(std::async(std::launch::async, walk, kMixed[1], walks.size()));
  for (std::future<int>& each : walks) EXPECT_GT(each.get(), 50);
}

}  // namespace
}  // namespace attnd::test
