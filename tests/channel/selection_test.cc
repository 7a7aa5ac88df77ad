// Index lists on a channel, and the selection that it keeps within a step.
#include <algorithm>

#include "attnd/tensor.h"
#include "kernels/base/status_macros.h"
#include "tests/channel/fixture.h"

namespace attnd::test {
namespace {

using client::TensorView;

constexpr int64_t kIndexHeads = 32;
constexpr int64_t kDim = 128;
constexpr int64_t kCount = 5;

// Layer 0 holds index keys.
v1::PoolSpec SparseSpec(v1::PageOwner owner) {
  auto spec = FromText<v1::PoolSpec>(Substitute(
      "dtype: DATA_TYPE_BF16 "
      "groups { layers: 0 kv_heads: 1 key_dim: $0 value_dim: $0 v_in_k: true page_size: $1 "
      "         pages: 96 dtype: DATA_TYPE_FP8 } "
      "groups { layers: [1, 2, 3] kv_heads: 2 key_dim: $0 value_dim: $0 page_size: $1 pages: 96 }",
      kDim, kPageSize));
  spec.set_owner(owner);
  return spec;
}

// A Select, and three layers that attend to its result.
class SparseForward {
 public:
  SparseForward(int64_t rows, uint32_t seed)
      : weights_(client::FromFloats(v1::DATA_TYPE_F32, {rows, kIndexHeads},
                                    client::ToFloats(RandomTensor({rows, kIndexHeads}, seed)))) {
    calls_.push_back({FromText<v1::StepRequest>(Substitute("select { count: $0 }", kCount)),
                      RandomTensor({rows, kIndexHeads, kDim}, ++seed),
                      RandomTensor({rows, 1, kDim}, ++seed),
                      {},
                      client::FromInts({rows, kCount}, std::vector<int32_t>(rows * kCount))});
    for (int layer = 1; layer < kModelLayers; ++layer) {
      calls_.push_back({FromText<v1::StepRequest>(
                            Substitute("layer: $0 options { batch_invariant: true }", layer)),
                        RandomTensor({rows, 4, kDim}, ++seed),
                        RandomTensor({rows, 2, kDim}, ++seed),
                        RandomTensor({rows, 2, kDim}, ++seed), RandomTensor({rows, 4, kDim}, 0)});
    }
    for (LayerCall& call : calls_) call.settings.mutable_options()->set_causal(true);
  }

  const Forward& calls() const { return calls_; }
  void Spoil() { std::ranges::fill(*calls_[0].out.mutable_data(), 0x7f); }

  // The lists come back, and go out again.
  absl::Status RunByCalls(const client::Cache& cache, const client::Batch& batch) {
    for (int layer = 0; layer < kModelLayers; ++layer) {
      ATTND_TRY(cache.Step(batch, calls_[layer].settings, ViewsOf(layer, false)).status());
    }
    return absl::OkStatus();
  }

  // Without `keep`, the layers are sent the lists that this object holds.
  absl::Status RunOn(Channel& channel, int gpu, const client::Batch& batch, bool keep,
                     int first_layer = 0) {
    std::vector<client::Tensors> views(kModelLayers);
    for (int layer = 0; layer < kModelLayers; ++layer) views[layer] = ViewsOf(layer, keep);
    ATTND_ASSIGN(const PlacedLayers placed, PlacedLayers::On(gpu, views));
    ATTND_TRY(channel.Begin(batch));
    absl::Status status;
    for (int layer = first_layer; layer < kModelLayers && status.ok(); ++layer) {
      v1::StepRequest settings = calls_[layer].settings;
      layer == 0 ? settings.mutable_select()->set_keep(keep) : settings.set_use_selection(keep);
      status = channel.Run(settings, placed[layer]);
    }
    status.Update(channel.End().status());
    return status.ok() ? placed.Fetch() : status;
  }

 private:
  client::Tensors ViewsOf(int layer, bool keep) const {
    const LayerCall& call = calls_[layer];
    if (layer == 0) {
      return {.q = TensorView::Of(call.q),
              .k = TensorView::Of(call.k),
              .out = keep ? TensorView() : TensorView::Of(call.out),
              .weights = TensorView::Of(weights_)};
    }
    client::Tensors views = call.views();
    if (!keep) views.indices = TensorView::Of(calls_[0].out);
    return views;
  }

  v1::Tensor weights_;
  Forward calls_;
};

class Selections : public Twins {};
INSTANTIATE_TEST_SUITE_P(On, Selections, testing::ValuesIn(Ways({Shards::kNone})),
                         testing::PrintToStringParamName());

TEST_P(Selections, OneThatIsKeptActsAsOneThatIsSent) {
  for (const v1::PageOwner owner : Owners()) {
    Start(SparseSpec(owner));
    uint32_t seed = 0;
    for (const Tokens& tokens : {Tokens{1, 2, 1}, {100, 30, 90}, {1, 1, 1}, {1, 0, 2}}) {
      SparseForward kept(tokens[0] + tokens[1] + tokens[2], seed += 20);
      SparseForward sent = kept;
      ASSERT_OK(kept.RunOn(channel(), gpu(), model().BatchFor(tokens), true));
      ASSERT_OK(sent.RunByCalls(twin().cache(), twin().BatchFor(tokens)));
      for (int layer = 1; layer < kModelLayers; ++layer) {
        EXPECT_TRUE(kept.calls()[layer].out.data() == sent.calls()[layer].out.data()) << layer;
      }
      model().Advance(tokens);
      twin().Advance(tokens);
      EXPECT_EQ(model().State(), twin().State());
    }
  }
}

TEST_P(Selections, OneEndsWithItsStep) {
  Start(SparseSpec(v1::PAGE_OWNER_CALLER));
  const client::Batch batch = model().BatchFor({3, 1, 1});
  SparseForward forward(5, 0);
  ASSERT_OK(forward.RunOn(channel(), gpu(), batch, true));
  EXPECT_EQ(forward.RunOn(channel(), gpu(), batch, true, 1).code(), Code::kFailedPrecondition);
  EXPECT_OK(forward.RunOn(channel(), gpu(), batch, true));
}

TEST_P(Selections, AnEntryOutOfRangeUndoesTheStep) {
  Start(SparseSpec(v1::PAGE_OWNER_SERVER));
  const std::string before = model().State();
  const client::Batch batch = model().BatchFor({3, 1, 1});
  SparseForward forward(5, 0);
  forward.Spoil();
  EXPECT_THAT(forward.RunOn(channel(), gpu(), batch, false, 1),
              Fails(Code::kInvalidArgument, "has 2139062143"));
  EXPECT_EQ(model().State(), before);
  EXPECT_OK(forward.RunOn(channel(), gpu(), batch, true));
}

}  // namespace
}  // namespace attnd::test
