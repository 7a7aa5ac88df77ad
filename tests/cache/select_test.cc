// Select as a step, and the selection that a stream keeps.
#include "attnd/tensor.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

using testing::ElementsAre;

std::string Entries(const std::vector<int32_t>& entries) { return BytesIn(entries); }

v1::StepRequest Kept(v1::StepRequest request) {
  request.mutable_select()->set_keep(true);
  return request;
}

class Selects : public testing::Test {
 protected:
  explicit Selects(const RigOptions& options = {}) : rig_(options) {}

  // The best two are keys 1 and 3.
  v1::StepRequest First(uint64_t sequence, int64_t count = 2) {
    return RampSelect(pool_, sequence, 0, {1, 9, 2, 7, 3}, ++number_, count);
  }
  v1::StepRequest Using(uint64_t sequence, int layer = 1, int64_t position = 0,
                        const std::vector<float>& numbers = {1, 2, 4, 8, 16}) {
    v1::StepRequest request = RampStep(pool_, sequence, position, numbers, ++number_);
    request.set_layer(layer);
    request.set_use_selection(true);
    return request;
  }
  uint64_t NewSequence() const { return rig_.CreateSequence(rig_.lease, pool_); }
  int64_t KeptBytes() const {
    return rig_.engine->store().quotas().devices().front().selection_bytes.used();
  }

  Rig rig_;
  const uint64_t pool_ = rig_.CreatePool(rig_.lease, SparseRampPool("SERVER"));
  const uint64_t sequence_ = NewSequence();
  uint64_t number_ = 0;
};

TEST_F(Selects, AStepAppendsIndexKeysAndReturnsTheBest) {
  const v1::StepResponse first = rig_.Step(First(sequence_)).value();
  EXPECT_EQ(first.out().dtype(), v1::DATA_TYPE_I32);
  EXPECT_THAT(first.out().shape(), ElementsAre(1, 2));
  EXPECT_EQ(first.out().data(), Entries({1, 3}));
  EXPECT_EQ(first.execution().kernel(), "select");
  EXPECT_EQ(rig_.Step(RampSelect(pool_, sequence_, 5, {8}, 2, 2)).value().out().data(),
            Entries({1, 5}));

  v1::StepRequest request = RampSelect(pool_, sequence_, 6, {}, 0, 4);
  request.mutable_options()->set_window_left(2);
  EXPECT_EQ(rig_.Step(request).value().out().data(), Entries({3, 4, 5, -1}));
  request.clear_options();
  *request.mutable_select() = FromText<v1::Select>("count: 2 block: 2");
  const v1::StepResponse blocks = rig_.Step(request).value();
  EXPECT_THAT(blocks.out().shape(), ElementsAre(1, 1, 2));
  EXPECT_EQ(blocks.out().data(), Entries({0, 2}));
}

TEST_F(Selects, WithNoQueriesItOnlyAppends) {
  v1::StepRequest request = First(sequence_);
  request.mutable_batch()->mutable_sequences(0)->set_queries(0);
  *request.mutable_q() = RampTensor({});
  *request.mutable_select() = FromText<v1::Select>("count: 2 weights { dtype: 1 shape: [0, 1] }");
  EXPECT_THAT(rig_.Step(request).value().out().shape(), ElementsAre(0, 2));
  EXPECT_EQ(rig_.Step(RampSelect(pool_, sequence_, 5, {}, 0, 1)).value().out().data(),
            Entries({1}));
}

TEST_F(Selects, AKeptResultServesLaterLayersAndItsMemoryLaterSteps) {
  StepStream stream = rig_.OpenStream();
  EXPECT_FALSE(stream.Step(Kept(First(sequence_))).value().has_out());
  const int64_t held = KeptBytes();
  EXPECT_GT(held, 0);
  EXPECT_THAT(MeansOf(stream.Step(Using(sequence_))), ElementsAre(5));
  // A result that is returned leaves the kept one alone.
  ASSERT_OK(stream.Step(RampSelect(pool_, sequence_, 5, {}, 0, 1)).status());
  EXPECT_THAT(MeansOf(stream.Step(Using(sequence_, 2))), ElementsAre(5));

  ASSERT_OK(stream.Step(Kept(RampSelect(pool_, sequence_, 5, {8}, ++number_, 2))).status());
  EXPECT_THAT(MeansOf(stream.Step(Using(sequence_, 1, 5, {32}))), ElementsAre(17));
  EXPECT_EQ(KeptBytes(), held);
  ASSERT_OK(stream.Step(Kept(RampSelect(pool_, sequence_, 6, {}, 0, held))).status());
  EXPECT_THAT(MeansOf(stream.Step(Using(sequence_, 1, 6, {}))), ElementsAre(10.5));
  EXPECT_TRUE(Eventually([&] { return KeptBytes() == 4 * held; }));
  EXPECT_OK(stream.Close());
  EXPECT_TRUE(Eventually([&] { return KeptBytes() == 0; }));
}

TEST_F(Selects, AKeptListOfBlocksBringsItsBlockSize) {
  StepStream stream = rig_.OpenStream();
  v1::StepRequest request = First(sequence_);
  *request.mutable_select() = FromText<v1::Select>("count: 2 block: 2 local_blocks: 1 keep: true");
  ASSERT_OK(stream.Step(request).status());
  EXPECT_THAT(MeansOf(stream.Step(Using(sequence_))), ElementsAre(6.333F));
}

TEST_F(Selects, AStaleSelectionIsRefused) {
  EXPECT_THAT(rig_.Step(Using(sequence_)).status(),
              Fails(Code::kFailedPrecondition, "only a stream or a channel"));
  EXPECT_THAT(rig_.OpenStream().Step(Using(sequence_)).status(),
              Fails(Code::kFailedPrecondition, "no Select of this step"));
  const std::vector<std::function<v1::StepRequest(uint64_t)>> others = {
      [&](uint64_t) { return Using(NewSequence()); },
      [&](uint64_t sequence) { return Using(sequence, 1, 0, {1, 2, 4, 8}); },
      [&](uint64_t sequence) {
        v1::StepRequest request = Using(sequence);
        MergeText("queries: 2 query_position: 4", *request.mutable_batch()->mutable_sequences(0));
        *request.mutable_q() = RampTensor({0, 0});
        return request;
      },
      [&](uint64_t sequence) {
        EXPECT_OK(rig_.Truncate(sequence, 0, ++number_));
        return Using(sequence);
      }};
  for (const auto& other : others) {
    StepStream stream = rig_.OpenStream();
    const uint64_t sequence = NewSequence();
    ASSERT_OK(stream.Step(Kept(First(sequence))).status());
    EXPECT_THAT(stream.Step(other(sequence)).status(),
                Fails(Code::kFailedPrecondition, "select again"));
    EXPECT_EQ(rig_.InspectSequence(sequence).lengths(1), 0);
  }
}

TEST_F(Selects, InACallersPoolOtherSlotsAreOtherSequences) {
  const uint64_t pool = rig_.CreatePool(rig_.lease, SparseRampPool("CALLER"));
  const auto in_page = [&](int32_t page, v1::StepRequest request) {
    *request.mutable_batch() = FromText<v1::StepBatch>(Substitute(
        "pool: $0 sequences { queries: 1 keys: 1 } tables {} tables { group: 1 }", pool));
    for (v1::GroupTables& tables : *request.mutable_batch()->mutable_tables()) {
      *tables.mutable_block_table() = client::FromInts({1, 1}, std::vector{page});
      *tables.mutable_slots() = client::FromInts({1}, std::vector{page * (2 + tables.group())});
    }
    return request;
  };
  StepStream stream = rig_.OpenStream();
  ASSERT_OK(stream.Step(in_page(1, Kept(RampSelect(0, 0, 0, {1}, ++number_, 1)))).status());
  EXPECT_THAT(MeansOf(stream.Step(in_page(1, Using(0, 1, 0, {6})))), ElementsAre(6));
  EXPECT_THAT(stream.Step(in_page(2, Using(0, 1, 0, {6}))).status(),
              Fails(Code::kFailedPrecondition, "select again"));
}

TEST_F(Selects, ListsForEachIndexHeadNeedAsManyKvHeads) {
  StepStream stream = rig_.OpenStream();
  v1::StepRequest request = First(sequence_);
  *request.mutable_q() =
      client::FromFloats(v1::DATA_TYPE_F32, {1, 2, kRampDim}, std::vector<float>(2 * kRampDim, 1));
  *request.mutable_select() = FromText<v1::Select>("count: 2 block: 2 keep: true");
  ASSERT_OK(stream.Step(request).status());
  EXPECT_THAT(stream.Step(Using(sequence_)).status(),
              Fails(Code::kFailedPrecondition, "has 2 lists for each query"));
}

TEST_F(Selects, AResultTooLargeToKeepOrReturnChangesNothing) {
  store::Quota& own = rig_.engine->store().quotas().IdentityNamed("").bytes;
  own.set_limit(own.used() + (1 << 20));
  EXPECT_THAT(rig_.OpenStream().Step(Kept(First(sequence_, 1 << 20))).status(),
              Fails(Code::kResourceExhausted, "at most"));
  EXPECT_THAT(rig_.Step(First(sequence_, 1 << 30)).status(),
              Fails(Code::kResourceExhausted, "--max-message-bytes"));
  EXPECT_EQ(rig_.InspectSequence(sequence_).lengths(0), 0);
  EXPECT_EQ(KeptBytes(), 0);
}

TEST_F(Selects, AFailedOneIsUndoneAndCanBeSentAgain) {
  const v1::StepRequest request = First(sequence_);
  rig_.device.failing_runs = 1;
  EXPECT_FALSE(rig_.Step(request).ok());
  EXPECT_EQ(rig_.InspectSequence(sequence_).lengths(0), 0);
  EXPECT_EQ(rig_.Step(request).value().out().data(), Entries({1, 3}));
  EXPECT_EQ(rig_.Step(request).value().out().data(), Entries({1, 3}));
  EXPECT_EQ(rig_.InspectSequence(sequence_).lengths(0), 5);
}

TEST_F(Selects, MalformedOnesAreRefused) {
  v1::StepRequest request = First(sequence_);
  Cases cases = {{"select { count: 0 }", "select.count is 0"},
                 {"select { count: 4294967297 }", "select.count is 4294967297"},
                 {"select { block: -1 }", "select.block is -1"},
                 {"select { block: 2 }", "both weights and block"},
                 {"select { local_blocks: -1 }", "select.local_blocks is -1"},
                 {"select { local_blocks: 1 }", "select.block is 0"},
                 {"select { weights { dtype: DATA_TYPE_F16 } }", "select.weights.dtype"},
                 {"select { weights { shape: 1 } }", "select.weights.shape has 3 dimensions"},
                 {"select { keep: true }", "only a stream or a channel"},
                 {"select { keep: true } regions { out {} }", "regions.out must not be"}};
  for (const char* change :
       {"fused {}", "indices {}", "bias {}", "use_selection: true", "want_lse: true",
        "regions { lse {} }", "options { softcap: 1 }", "options { alibi_slopes: 1 }",
        "options { sinks: 1 }", "options { precision: PRECISION_FP8 }",
        "options { batch_invariant: true }", "options { index_block: 1 }"}) {
    cases.emplace_back(change, "select is set, so ");
  }
  rig_.ExpectRefusals("Step", request, cases);
  request.mutable_select()->clear_weights();
  rig_.ExpectRefusals("Step", request, {{"", "neither weights nor block"}});
  *request.mutable_v() = request.k();
  rig_.ExpectRefusals("Step", request, {{"layer: 1", "group 1 must have v_in_k and one KV head"}});
  request.clear_q();
  rig_.ExpectRefusals("Step", request, {{"", "select is set, but q is missing"}});
  EXPECT_THAT(rig_.InspectSequence(sequence_).lengths(), ElementsAre(0, 0, 0));
}

class WrongSelects : public Selects {
 protected:
  WrongSelects()
      : Selects({.before_start = [](DeviceInfo&, DeviceControls& controls) {
          controls.wrong_selections = true;
        }}) {}
};

TEST_F(WrongSelects, AreRefusedAndCounted) {
  EXPECT_THAT(rig_.Step(First(sequence_)).status(),
              Fails(Code::kUnimplemented, "Select failed its check"));
  EXPECT_EQ(rig_.Metric(R"(attnd_kernel_check_failures_total{device="$0",kernel="select"})"), 1);
  const v1::Kernel listed = *rig_.GetStatus().devices(0).kernels().rbegin();
  EXPECT_EQ(listed.name(), "select");
  EXPECT_FALSE(listed.enabled());
}

}  // namespace
}  // namespace attnd::test
