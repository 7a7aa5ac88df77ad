// Steps with index lists and a bias.
#include <cmath>

#include "attnd/tensor.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

using testing::ElementsAre;

v1::StepRequest Listing(v1::StepRequest request, const std::vector<int32_t>& entries) {
  *request.mutable_indices() = client::FromInts({1, std::ssize(entries)}, entries);
  return request;
}

v1::StepRequest Biased(v1::StepRequest request, const std::vector<float>& row) {
  *request.mutable_bias() = client::FromFloats(v1::DATA_TYPE_F32, {std::ssize(row)}, row);
  return request;
}

class Sparse : public testing::Test {
 protected:
  // Appends 1, 2, 4, 8 and 16 to a new sequence.
  v1::StepRequest NewStep() const {
    return RampStep(pool_, rig_.CreateSequence(rig_.lease, pool_), 0, {1, 2, 4, 8, 16}, 1);
  }

  Rig rig_;
  const uint64_t pool_ =
      rig_.CreatePool(rig_.lease, RampPool("SERVER", "layers: [0, 1] page_size: 2 pages: 32"));
};

TEST_F(Sparse, AQuerySeesOnlyItsListedKeysAndEachOnce) {
  EXPECT_THAT(MeansOf(rig_.Step(Listing(NewStep(), {4, -1, 1, 4}))), ElementsAre(9));
  EXPECT_THAT(MeansOf(rig_.Step(Listing(NewStep(), {-1}))), ElementsAre(0));
  v1::StepRequest blocks = Listing(NewStep(), {2, 0});
  blocks.mutable_options()->set_index_block(2);
  EXPECT_THAT(MeansOf(rig_.Step(blocks)), ElementsAre(6.333F));
}

TEST_F(Sparse, ABiasWeighsKeysAndHidesThem) {
  const std::vector<float> row = {std::log(3.0F), -INFINITY, -INFINITY, -INFINITY, 0, NAN};
  EXPECT_THAT(MeansOf(rig_.Step(Biased(NewStep(), row))), ElementsAre(4.75));
  EXPECT_THAT(MeansOf(rig_.Step(Listing(Biased(NewStep(), row), {1, 4}))), ElementsAre(16));
  EXPECT_THAT(MeansOf(rig_.Step(Biased(NewStep(), {7}))), ElementsAre(6.2F));
}

TEST_F(Sparse, LayersOfOneBatchMayDifferInListsAndBias) {
  StepStream stream = rig_.OpenStream();
  v1::StepRequest request = NewStep();
  EXPECT_THAT(MeansOf(stream.Step(request)), ElementsAre(6.2F));
  request.clear_batch();
  for (int repeat = 0; repeat < 3; ++repeat) {
    EXPECT_THAT(MeansOf(stream.Step(Listing(request, {3}))), ElementsAre(8));
    EXPECT_THAT(MeansOf(stream.Step(Listing(request, {0, 1, 2, 3}))), ElementsAre(3.75));
    EXPECT_THAT(MeansOf(stream.Step(Biased(request, {0, 0, 0, 0, -INFINITY}))), ElementsAre(3.75));
    EXPECT_THAT(MeansOf(stream.Step(request)), ElementsAre(6.2F));
  }
}

TEST_F(Sparse, PositionsCountTheKeysThatAWindowHasFreed) {
  const uint64_t pool = rig_.CreatePool(
      rig_.lease, RampPool("SERVER", "layers: 0 page_size: 2 pages: 4 window_left: 2"));
  const uint64_t sequence = rig_.CreateSequence(rig_.lease, pool);
  for (int position = 0; position < 12; ++position) {
    ASSERT_OK(
        rig_.Step(RampStep(pool, sequence, position, {1.0F * position}, 1 + position)).status());
  }
  ASSERT_THAT(rig_.InspectSequence(sequence).pages(), ElementsAre(2));
  const v1::StepRequest step = RampStep(pool, sequence, 12, {}, 0);
  EXPECT_THAT(MeansOf(rig_.Step(Listing(step, {0, 1, 8, 9, 11}))), ElementsAre(10));
  std::vector<float> row(12, 0);
  row[9] = -INFINITY;
  EXPECT_THAT(MeansOf(rig_.Step(Biased(step, row))), ElementsAre(10.5));
  EXPECT_THAT(rig_.Step(Biased(step, {0, 0, 0, 0})).status(),
              Fails(Code::kInvalidArgument, "bias.shape[0] (keys) is 4, but must be 12 to"));
  EXPECT_THAT(rig_.Step(Listing(step, {12})).status(), Fails(Code::kInvalidArgument, "has 12"));
}

TEST_F(Sparse, AnEntryOutOfRangeUndoesTheStepAndIsNoFault) {
  const v1::StepRequest request = NewStep();
  const uint64_t sequence = request.batch().sequences(0).sequence();
  for (const int32_t entry : {5, -2, std::numeric_limits<int32_t>::max()}) {
    EXPECT_THAT(rig_.Step(Listing(request, {0, entry})).status(),
                Fails(Code::kInvalidArgument, Substitute("indices[0] has $0", entry)));
    EXPECT_THAT(rig_.InspectSequence(sequence).lengths(), ElementsAre(0, 0));
    EXPECT_THAT(rig_.InspectPool(pool_).free_pages(), ElementsAre(32));
  }
  EXPECT_TRUE(rig_.IsServing());
  EXPECT_THAT(MeansOf(rig_.Step(Listing(request, {2}))), ElementsAre(4));
}

TEST_F(Sparse, SuchCallsShareNoLaunchAndFailAlone) {
  auto blocker = rig_.HeldStep(NewStep());
  std::vector<std::future<StepResult>> results;
  for (const v1::StepRequest& request :
       {Listing(NewStep(), {0}), Listing(NewStep(), {9}), Listing(NewStep(), {1}), NewStep(),
        Biased(NewStep(), {0}), Biased(NewStep(), {0}), NewStep()}) {
    results.push_back(rig_.StepLater(request));
    ASSERT_TRUE(rig_.Reaches(kDepth, static_cast<double>(results.size())));
  }
  rig_.Resume();
  EXPECT_OK(blocker.get().status());
  EXPECT_THAT(results[1].get().status(), Fails(Code::kInvalidArgument, "indices[0] has 9"));
  for (const auto& [index, mean, calls] : {std::tuple{0, 1.0F, 1},
                                           {2, 2.0F, 1},
                                           {3, 6.2F, 2},
                                           {4, 6.2F, 1},
                                           {5, 6.2F, 1},
                                           {6, 6.2F, 2}}) {
    const StepResult result = results[index].get();
    EXPECT_THAT(MeansOf(result), ElementsAre(mean));
    EXPECT_EQ(result->execution().batched_calls(), calls) << index;
  }
}

TEST_F(Sparse, AStepThatIsAnnouncedHasTheirShapesChecked) {
  v1::StepRequest request = NewStep();
  request.mutable_batch()->set_phase(v1::STEP_PHASE_CHECK);
  *request.mutable_q() = *request.mutable_k() = *request.mutable_v() = RampTensor({});
  MergeText(
      "indices { dtype: DATA_TYPE_I32 shape: [0, 3] } "
      "bias { dtype: DATA_TYPE_F32 shape: [1, 1, 0, 5] }",
      request);
  EXPECT_OK(rig_.Step(request).status());
  rig_.ExpectRefusals("Step", request, {{"indices { dtype: DATA_TYPE_I64 }", "indices.dtype"}});
}

TEST_F(Sparse, MalformedOnesAreRefused) {
  const v1::StepRequest good = NewStep();
  rig_.ExpectRefusals(
      "Step", good,
      {{"indices { dtype: DATA_TYPE_I64 shape: [1, 1] }", "indices.dtype is DATA_TYPE_I64"},
       {"indices { dtype: 7 shape: 1 }", "indices.shape has 1 dimensions"},
       {"indices { dtype: 7 shape: [2, 1] }", "indices.shape[0] (tokens) is 2, but must be 1"},
       {"indices { dtype: 7 shape: [1, 0] }", "indices.shape[1] (entries) is 0"},
       {"indices { dtype: 7 shape: [1, 2, 1] }", "indices.shape[1] (KV heads) is 2, but must be 1"},
       {"indices { dtype: 7 shape: [1, 2] data: 'abcd' }", "indices.data has 4 bytes"},
       {"options { index_block: 2 }", "options.index_block is set, but indices is missing"},
       {"bias { dtype: DATA_TYPE_BOOL }", "bias.dtype is DATA_TYPE_BOOL"},
       {"bias { dtype: DATA_TYPE_F16 }", "must be DATA_TYPE_F32 or q's"},
       {"bias { dtype: 1 shape: [1, 1, 1, 1, 1] }", "bias.shape has 5 dimensions"},
       {"bias { dtype: 1 shape: [2, 1, 1, 5] }", "bias.shape[0] (sequences) is 2, but must be 1"},
       {"bias { dtype: 1 shape: [2, 1, 5] }", "bias.shape[0] (heads) is 2, but must be 1"},
       {"bias { dtype: 1 shape: [0, 5] }", "bias.shape[0] (queries) is 0"},
       {"bias { dtype: 1 shape: [1073741824, 1073741824] }", "a tensor has at most"},
       {"bias { dtype: 1 shape: 5 }", "bias.data has 0 bytes"}});
  v1::StepRequest listing = Listing(good, {0});
  rig_.ExpectRefusals("Step", listing,
                      {{"options { index_block: 0 }", "options.index_block is 0"},
                       {"options { index_block: 4294967297 }", "options.index_block is 4294967297"},
                       {"use_selection: true", "use_selection is set, so indices must be absent"}});
  listing.clear_q();
  rig_.ExpectRefusals("Step", listing, {{"", "but q is missing"}});
}

}  // namespace
}  // namespace attnd::test
