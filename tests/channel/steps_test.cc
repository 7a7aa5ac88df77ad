// A step on a channel gives the bits, lengths and pages that Step calls give.
#include "attnd/tensor.h"
#include "attnd/weight.h"
#include "client/cpp/base/views.h"
#include "client/cpp/state/staged_tensors.h"
#include "dataplane/mailbox.h"
#include "tests/channel/fixture.h"

namespace attnd::test {
namespace {

class Steps : public Twins {};
INSTANTIATE_TEST_SUITE_P(
    On, Steps, testing::ValuesIn(Ways({Shards::kNone, Shards::kByHeads, Shards::kByKeys})),
    testing::PrintToStringParamName());

class OnePoolSteps : public Twins {};
INSTANTIATE_TEST_SUITE_P(On, OnePoolSteps, testing::ValuesIn(Ways({Shards::kNone})),
                         testing::PrintToStringParamName());

TEST_P(Steps, PrefillDecodeAndMixedBatches) {
  for (const v1::PageOwner owner : Owners()) {
    Start(ModelSpec(owner));
    ExpectSame({21, 3, 0});
    for (int i = 0; i < 5; ++i) ExpectSame({1, 1, 1});
    ExpectSame({1, 40, 0});
    ExpectSame({0, 2, 17});
  }
}

TEST_P(Steps, OptionsMayDifferFromLayerToLayer) {
  Start();
  for (const Tokens& tokens : {Tokens{30, 9, 1}, Tokens{1, 1, 1}}) {
    Forward forward = Draw(tokens);
    for (LayerCall& layer : forward) layer.settings.mutable_options()->set_batch_invariant(false);
    forward[1].settings.mutable_options()->set_window_left(5);
    forward[2].settings.mutable_options()->set_softcap(2);
    forward[3].settings.mutable_options()->set_chunk(8);
    ExpectSame(tokens, forward);
  }
}

// Such a layer is described by its number alone. The third is unlike the second in every other
// step.
TEST_P(Steps, LayersThatAreAlike) {
  for (const v1::PageOwner owner : Owners()) {
    Start(ModelSpec(owner));
    for (int step = 0; step < 4; ++step) {
      const Tokens tokens = {step < 2 ? 14 : 1, 1, 2};
      Forward forward = Draw(tokens);
      for (LayerCall& layer : forward) layer.lse = forward[step / 2].lse;
      if (step % 2 == 1) forward[2].settings.mutable_options()->set_softcap(2);
      ExpectSame(tokens, forward);
    }
  }
}

TEST_P(Steps, ALayerMayAttendToWhatTheStepHasAppended) {
  for (const v1::PageOwner owner : Owners()) {
    Start(ModelSpec(owner));
    for (const Tokens& tokens : {Tokens{14, 2, 5}, Tokens{1, 1, 1}}) {
      Forward forward = Draw(tokens);
      for (LayerCall& again : Draw(tokens)) {
        again.k = again.v = {};
        forward.push_back(std::move(again));
      }
      forward[1].q = forward[1].out = forward[1].lse = {};  // It only appends.
      ExpectSame(tokens, forward);
    }
  }
}

TEST_P(Steps, AStepMayLeaveOutLayers) {
  Start();
  Forward forward = Draw({6, 1, 2});
  forward.erase(forward.begin() + 2);
  ExpectSame({6, 1, 2}, forward);
}

TEST_P(Steps, ALayersOwnBatchHasMasksAndServesTheLaterLayers) {
  const auto add_masks = [](v1::StepBatch& batch) {
    for (v1::StepSequence& sequence : *batch.mutable_sequences()) {
      std::string visible(sequence.queries() * 9, 1);
      for (size_t i = 0; i < visible.size(); i += 2) visible[i] = 0;
      *sequence.mutable_mask() =
          client::MakeTensor(v1::DATA_TYPE_BOOL, {sequence.queries(), 9}, visible);
    }
  };
  for (const v1::PageOwner owner : Owners()) {
    Start(ModelSpec(owner));
    ExpectSame({10, 15, 9});
    Forward forward = Draw({5, 1, 2});
    forward[1].own_batch = add_masks;
    forward[3].own_batch = [](v1::StepBatch&) {};
    ExpectSame({5, 1, 2}, forward);
    ExpectSame({1, 1, 1});
  }
}

TEST_P(Steps, ForkedSequencesCopyTheirSharedPage) {
  Start(ModelSpec(), 1);
  ExpectSame({14});
  for (Model* each : {&model(), &twin(), &model(), &twin()}) each->Fork(0);
  ExpectSame({0, 1, 0});
  ExpectSame({3, 1, 7});
  ExpectSame({1, 1, 1});
  EXPECT_TRUE(model().ReleaseFreesAll());
}

// The windowed group has too few pages for the whole sequences.
TEST_P(Steps, AWindowedGroupFreesItsOldPages) {
  v1::PoolSpec spec = ModelSpec();
  v1::LayerGroup& windowed = SplitGroup(spec);
  windowed.set_window_left(6);
  windowed.set_pages(16);
  Start(spec);
  for (int i = 0; i < 8; ++i) ExpectSame({7, 1, 5});
}

TEST_P(Steps, TheAreaGrowsWithinAStep) {
  v1::PoolSpec spec = ModelSpec(v1::PAGE_OWNER_SERVER, 128);
  v1::LayerGroup& wide = SplitGroup(spec);
  wide.set_kv_heads(4);
  wide.set_key_dim(256);
  wide.set_value_dim(256);
  Start(spec);
  const Forward forward = Draw({130, 130, 130});
  ASSERT_LT(forward[0].q.data().size() * 4, client::AreaSizeFor(1));
  ASSERT_GT(forward[2].q.data().size() * 3, 2 * client::AreaSizeFor(1));
  ExpectSame({130, 130, 130}, forward);
  ExpectSame({1, 1, 1});
}

TEST_P(Steps, AStepTooLargeForTheChannelGoesByStepStream) {
  Start();
  const Forward forward = Draw({9, 2, 1});
  Forward done = forward;
  ASSERT_OK(RunOnChannel(channel(), model().BatchFor({9, 2, 1}), done, {gpu(), int64_t{1} << 40}));
  EXPECT_EQ(channel().transport(), Transport::kStream);
  ExpectTwinAgrees({9, 2, 1}, done, forward);
  ExpectSame({1, 1, 1});
}

// The two micro-batches are the first sequence and the other two.
TEST_P(Steps, TwoChannelsInterleave) {
  Start();
  ExpectSame({5, 20, 9});
  Channel other = Open();
  const std::array channels = {&channel(), &other};
  const std::array<Tokens, 2> tokens = {Tokens{3, 0, 0}, Tokens{0, 1, 1}};
  const std::array fresh = {Draw(tokens[0]), Draw(tokens[1])};
  std::array done = fresh;
  std::vector<client::Tensors> views;
  for (const Forward& forward : done) {
    for (const LayerCall& layer : forward) views.push_back(layer.views());
  }
  const PlacedLayers placed = ValueOf(PlacedLayers::On(gpu(), views));
  const auto micro_batch = [&](const Model& of, int i) {
    auto batch = std::make_shared<v1::StepBatch>(*of.BatchFor(tokens[i]));
    batch->mutable_sequences()->DeleteSubrange(1 - i, 2 - i);
    return batch;
  };
  for (const int i : {0, 1}) ASSERT_OK(channels[i]->Begin(micro_batch(model(), i)));
  for (int layer = 0; layer < kModelLayers; ++layer) {
    for (const int i : {0, 1}) {
      ASSERT_OK(channels[i]->Post(done[i][layer].settings, placed[i * kModelLayers + layer]));
    }
    for (const int i : {layer % 2, 1 - layer % 2}) ASSERT_OK(channels[i]->Wait());
  }
  for (const int i : {1, 0}) ASSERT_OK(channels[i]->End().status());
  ASSERT_OK(placed.Fetch());
  for (const int i : {0, 1}) {
    Forward expected = fresh[i];
    ASSERT_OK(RunByCalls(twin().cache(), micro_batch(twin(), i), expected));
    EXPECT_OK(CompareOutputs(done[i], expected));
  }
  EXPECT_EQ(model().State(), twin().State());
}

TEST_P(OnePoolSteps, FusedLayers) {
  constexpr int64_t kHidden = 72;
  const auto qkv = ValueOf(client::Weight::Upload(lease(), RandomTensor({8 * 64, kHidden}, 1)));
  const auto out = ValueOf(client::Weight::Upload(lease(), RandomTensor({kHidden, 4 * 64}, 2)));
  const auto rotary = ValueOf(client::Weight::UploadTable(
      lease(), client::FromFloats(v1::DATA_TYPE_F32, {64, 32},
                                  client::ToFloats(RandomTensor({64, 32}, 3)))));
  for (const v1::PageOwner owner : Owners()) {
    Start(ModelSpec(owner));
    for (const Tokens& tokens : {Tokens{18, 3, 1}, Tokens{1, 1, 1}, Tokens{1, 0, 12}}) {
      Forward forward = Draw(tokens);
      for (LayerCall& layer : forward) {
        v1::FusedStep& fused = *layer.settings.mutable_fused();
        fused.set_qkv_weight(qkv.handle());
        fused.set_out_weight(out.handle());
        fused.set_rotary(rotary.handle());
        layer.out = RandomTensor({layer.q.shape(0), kHidden}, 4);
        layer.q = RandomTensor({layer.q.shape(0), kHidden}, 5 + layer.settings.layer());
        layer.k = layer.v = layer.lse = {};
      }
      ExpectSame(tokens, forward);
    }
  }
}

// Each layer has other tensors in the shared memory, and the rest outside it.
TEST_P(OnePoolSteps, TensorsInThePoolsSharedMemory) {
  constexpr int64_t kRoom = 16 << 10;
  constexpr std::array kShared = {0xc7, 0x41, 0x06, 0x80};  // Bits of kMembers.
  Start();
  const client::SharedBuffer shared =
      ValueOf(model().pool().Share(std::ssize(client::kMembers) * kRoom, gpu()));
  ASSERT_OK(shared.refusal);
  const Forward done = Draw({9, 2, 1});
  Forward fresh = done;
  ASSERT_OK(channel().Begin(model().BatchFor({9, 2, 1})));
  for (int layer = 0; layer < kModelLayers; ++layer) {
    const PlacedLayers placed = ValueOf(PlacedLayers::On(gpu(), {done[layer].views()}));
    client::Tensors tensors = placed[0];
    for (size_t i = 0; i < client::kMembers.size(); ++i) {
      client::TensorView& view = tensors.*client::kMembers[i];
      if (view && (kShared[layer] >> i & 1) != 0) view.data = shared.memory.get() + i * kRoom;
    }
    ASSERT_OK(client::CopyInputs(placed[0], tensors));
    ASSERT_OK(channel().Run(done[layer].settings, tensors));
    ASSERT_OK(client::CopyOutputs(tensors, done[layer].views()));
  }
  ASSERT_OK(channel().End().status());
  ExpectTwinAgrees({9, 2, 1}, done, std::move(fresh));
}

// The smaller is still more than the header of a UCX message can hold.
TEST_P(OnePoolSteps, RequestsOfAnySize) {
  Start(ModelSpec(v1::PAGE_OWNER_CALLER));
  const Tokens tokens = {3, 1, 2};
  for (const size_t bytes : {size_t{100} << 10, 2 * dataplane::Mailbox::kRingBytes + 1}) {
    const client::Batch batch = model().BatchFor(tokens, static_cast<int64_t>(bytes / 24 + 1));
    ASSERT_GT(batch->ByteSizeLong(), bytes);
    const Forward fresh = Draw(tokens);
    Forward done = fresh;
    done[1].own_batch = done[2].own_batch = [](v1::StepBatch&) {};
    ASSERT_OK(RunOnChannel(channel(), batch, done, {gpu()}));
    EXPECT_EQ(channel().transport(), transport());
    ExpectTwinAgrees(tokens, done, fresh);
  }
}

TEST_P(OnePoolSteps, EndGivesTheExecution) {
  Start();
  const Forward forward = Draw({9, 2, 1});
  const PlacedLayers placed = ValueOf(PlacedLayers::On(gpu(), {forward[0].views()}));
  ASSERT_OK(channel().Begin(model().BatchFor({9, 2, 1})));
  ASSERT_OK(channel().Run(forward[0].settings, placed[0]));
  const v1::Execution actual = ValueOf(channel().End());
  const v1::Execution expected = ValueOf(
      twin().cache().Step(twin().BatchFor({9, 2, 1}), forward[0].settings, forward[0].views()));
  EXPECT_EQ(actual.device(), expected.device());
  EXPECT_EQ(actual.kernel(), expected.kernel());
}

}  // namespace
}  // namespace attnd::test
