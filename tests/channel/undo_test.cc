// A step that is refused, fails or is abandoned leaves nothing, and the channel goes on.
#include "tests/channel/fixture.h"

namespace attnd::test {
namespace {

class Undo : public Twins {
 protected:
  // Begins a step, and runs its first `layers`. It leaves the next one posted, if `in_flight`.
  void RunPart(Channel& on, const Tokens& tokens, int layers, bool in_flight = false) {
    forward_ = Draw(tokens);
    std::vector<client::Tensors> views;
    for (const LayerCall& layer : forward_) views.push_back(layer.views());
    placed_ = ValueOf(PlacedLayers::On(gpu(), views));
    ASSERT_OK(on.Begin(model().BatchFor(tokens)));
    for (int i = 0; i < layers; ++i) ASSERT_OK(on.Run(forward_[i].settings, placed_[i]));
    if (in_flight) {
      ASSERT_OK(on.Post(forward_[layers].settings, placed_[layers]));
    }
  }

 private:
  Forward forward_;
  PlacedLayers placed_;
};
INSTANTIATE_TEST_SUITE_P(
    On, Undo, testing::ValuesIn(Ways({Shards::kNone, Shards::kByHeads, Shards::kByKeys})),
    testing::PrintToStringParamName());

TEST_P(Undo, ARefusalAtBeginChangesNothing) {
  Start(ModelSpec(v1::PAGE_OWNER_SERVER, 16));
  ExpectSame({14, 3, 0});
  EXPECT_THAT(channel().Begin(model().BatchFor({1, 2, 200})),
              Fails(Code::kResourceExhausted, "page"));
  EXPECT_THAT(channel().End().status(), Fails(Code::kResourceExhausted, "page"));
  EXPECT_EQ(model().State(), twin().State());
  for (const int64_t position : {2, 4}) {
    auto batch = std::make_shared<v1::StepBatch>(*model().BatchFor({5, 5, 5}));
    batch->mutable_sequences(1)->set_position(position);
    EXPECT_THAT(channel().Begin(batch), Fails(Code::kFailedPrecondition, "position"));
    EXPECT_EQ(model().State(), twin().State());
  }
  ExpectSame({1, 2, 3});
}

// The first group would free pages that have left its window, but the second has no room.
TEST_P(Undo, ARefusalByOneGroupFreesNoPagesOfAnother) {
  v1::PoolSpec spec = ModelSpec();
  SplitGroup(spec).set_pages(12);
  spec.mutable_groups(0)->set_window_left(3);
  Start(spec, 1);
  ExpectSame({11});
  EXPECT_THAT(channel().Begin(model().BatchFor({100})), Fails(Code::kResourceExhausted, "page"));
  EXPECT_EQ(model().State(), twin().State());
  ExpectSame({1});
}

TEST_P(Undo, AFailedLayerUndoesThoseBeforeIt) {
  const std::vector<std::pair<std::function<void(LayerCall&)>, Code>> mistakes = {
      {[](LayerCall& layer) { layer.settings.mutable_options()->set_softcap(-1); },
       Code::kInvalidArgument},
      {[](LayerCall& layer) { layer.settings.set_layer(0); }, Code::kFailedPrecondition},
      {[](LayerCall& layer) { layer.settings.set_layer(kModelLayers); }, Code::kInvalidArgument},
      {[](LayerCall& layer) { layer.settings.mutable_order()->set_number(1); },
       Code::kInvalidArgument},
      {[](LayerCall& layer) { layer.out = layer.k; }, Code::kInvalidArgument},
      {[](LayerCall& layer) { layer.k = layer.v = RandomTensor({1, 2, 64}, 0); },
       Code::kInvalidArgument}};
  Start();
  ExpectSame({14, 3, 0});
  for (size_t i = 0; i < mistakes.size(); ++i) {
    SCOPED_TRACE(testing::Message() << "mistake " << i);
    Forward forward = Draw({9, 1, 6});
    mistakes[i].first(forward[1 + i % 3]);
    EXPECT_THAT(Try(model().BatchFor({9, 1, 6}), forward), Fails(mistakes[i].second, ""));
    EXPECT_EQ(model().State(), twin().State());
    ExpectSame({1, 1, 1});
  }
}

TEST_P(Undo, ALayersOwnBatchMustHaveTheStepsTokens) {
  Start();
  ExpectSame({5, 3, 1});
  Forward forward = Draw({2, 1, 1});
  forward[2].own_batch = [](v1::StepBatch& batch) {
    batch.mutable_sequences(0)->set_queries(1);
    batch.mutable_sequences(1)->set_queries(2);
  };
  EXPECT_THAT(Try(model().BatchFor({2, 1, 1}), forward),
              Fails(Code::kInvalidArgument, "own batch"));
  EXPECT_EQ(model().State(), twin().State());
}

TEST_P(Undo, AbandonAtAnyLayer) {
  Start();
  ExpectSame({14, 3, 0});
  for (int half_layers = 0; half_layers <= 2 * kModelLayers; ++half_layers) {
    SCOPED_TRACE(testing::Message() << half_layers / 2.0 << " layers");
    RunPart(channel(), {9, 1, 6}, half_layers / 2, half_layers % 2 == 1);
    EXPECT_OK(channel().Abandon());
    EXPECT_THAT(channel().End().status(), Fails(Code::kAborted, "abandoned"));
    EXPECT_EQ(model().State(), twin().State());
    ExpectSame({1, 1, 1});
  }
}

TEST_P(Undo, DestroyingAChannelAbandonsItsStep) {
  Start();
  ExpectSame({14, 3, 0});
  for (const bool in_flight : {false, true}) {
    {
      Channel other = Open();
      RunPart(other, {9, 1, 6}, 2, in_flight);
    }
    EXPECT_EQ(model().State(), twin().State());
  }
  ExpectSame({1, 1, 1});
}

TEST_P(Undo, ForkedSequencesShareTheirPageAgain) {
  Start(ModelSpec(), 1);
  ExpectSame({14});
  for (Model* each : {&model(), &twin(), &model(), &twin()}) each->Fork(0);
  RunPart(channel(), {1, 7, 1}, 3);
  EXPECT_OK(channel().Abandon());
  EXPECT_EQ(model().Lengths(), twin().Lengths());
  // StepStream undoes by truncating, so each sequence keeps its copy of the page.
  if (transport() != Transport::kStream) {
    EXPECT_EQ(model().State(), twin().State());
  }
  ExpectSame({2, 1, 3});
  EXPECT_TRUE(model().ReleaseFreesAll());
}

// Pages that had left the window before the step stay free.
TEST_P(Undo, AWindowedGroupKeepsWhatTheNextStepNeeds) {
  v1::PoolSpec spec = ModelSpec();
  SplitGroup(spec).set_window_left(6);
  Start(spec);
  ExpectSame({21, 9, 2});
  RunPart(channel(), {30, 1, 12}, kModelLayers);
  EXPECT_OK(channel().Abandon());
  EXPECT_EQ(model().Lengths(), twin().Lengths());
  ExpectSame({1, 1, 1});
  EXPECT_TRUE(model().ReleaseFreesAll());
}

TEST_P(Undo, CallsOutOfOrderAreRefusedAndEndTheStep) {
  const auto out_of_order = [](const char* words) {
    return Fails(Code::kFailedPrecondition, words);
  };
  Start();
  const Forward forward = Draw({1, 1, 1});
  const PlacedLayers placed = ValueOf(PlacedLayers::On(gpu(), {forward[3].views()}));
  const auto post = [&] { return channel().Post(forward[3].settings, placed[0]); };
  EXPECT_THAT(post(), out_of_order("no step has begun"));
  EXPECT_THAT(channel().Wait(), out_of_order("no step has begun"));
  EXPECT_THAT(channel().End().status(), out_of_order("no step has begun"));
  EXPECT_THAT(channel().EndRecording().status(), out_of_order("no recording has begun"));
  EXPECT_THAT(channel().Begin(nullptr), Fails(Code::kInvalidArgument, "batch"));
  EXPECT_OK(channel().Abandon());
  ExpectSame({5, 3, 1});
  EXPECT_THAT(channel().End().status(), out_of_order("no step has begun"));

  RunPart(channel(), {1, 1, 1}, 1);
  EXPECT_THAT(channel().Begin(model().BatchFor({1, 1, 1})), out_of_order("has not ended"));
  EXPECT_THAT(channel().Wait(), out_of_order("no layer has been posted"));
  EXPECT_THAT(channel().End().status(), out_of_order("no layer has been posted"));
  EXPECT_EQ(model().State(), twin().State());

  RunPart(channel(), {1, 1, 1}, 1, true);
  EXPECT_THAT(post(), out_of_order("not been waited for"));
  EXPECT_THAT(channel().Wait(), out_of_order("not been waited for"));
  EXPECT_EQ(model().State(), twin().State());

  RunPart(channel(), {1, 1, 1}, kModelLayers - 1, true);
  EXPECT_THAT(channel().End().status(), out_of_order("not been waited for"));
  EXPECT_EQ(model().State(), twin().State());
  ExpectSame({1, 1, 1});
}

}  // namespace
}  // namespace attnd::test
