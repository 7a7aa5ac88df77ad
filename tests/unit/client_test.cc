#include <cmath>

#include <gtest/gtest.h>

#include "attnd/merge.h"
#include "attnd/tensor.h"
#include "client/cpp/split/split_attend.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::client {
namespace {

v1::AttendResponse Part(float out, float lse) {
  v1::AttendResponse part;
  *part.mutable_out() = FromFloats(v1::DATA_TYPE_F32, {1, 1, 1}, {&out, 1});
  *part.mutable_lse() = FromFloats(v1::DATA_TYPE_F32, {1, 1}, {&lse, 1});
  return part;
}

TEST(Merger, EmptyPartsStayEmptyAndOthersAreWeighed) {
  Merger merger;
  ASSERT_OK(merger.Add(Part(0, -INFINITY)));
  ASSERT_OK(merger.Add(Part(0, -INFINITY)));
  EXPECT_EQ(ToFloats(merger.Result().out()), std::vector{0.0F});
  EXPECT_EQ(ToFloats(merger.Result().lse()), std::vector{-INFINITY});
  ASSERT_OK(merger.Add(Part(4, 0)));
  ASSERT_OK(merger.Add(Part(8, std::log(3.0F))));
  EXPECT_FLOAT_EQ(ToFloats(merger.Result().out())[0], 7);
  EXPECT_FLOAT_EQ(ToFloats(merger.Result().lse())[0], std::log(4.0F));
  EXPECT_TRUE(absl::IsInvalidArgument(merger.Add({})));
}

TEST(Tensor, RoundsToNearestEven) {
  const std::vector values = {257.0F, 259.0F, 2049.0F, 1e5F};
  EXPECT_EQ(ToFloats(FromFloats(v1::DATA_TYPE_BF16, {4}, values)),
            (std::vector{256.0F, 260.0F, 2048.0F, 99840.0F}));
  EXPECT_EQ(ToFloats(FromFloats(v1::DATA_TYPE_F16, {4}, values)),
            (std::vector{257.0F, 259.0F, 2048.0F, INFINITY}));
}

TEST(Tensor, KnowsTheTypesOfPoolsAndTables) {
  const std::vector values = {0x1p-10F, 0x1.8p-9F, 2.5F, 17.0F, 19.0F, -1e5F};
  EXPECT_EQ(ToFloats(FromFloats(v1::DATA_TYPE_FP8, {6}, values)),
            (std::vector{0.0F, 0x1p-8F, 2.5F, 16.0F, 20.0F, -448.0F}));
  EXPECT_EQ(ToFloats(FromFloats(v1::DATA_TYPE_INT8, {6}, values)),
            (std::vector{0.0F, 0.0F, 2.0F, 17.0F, 19.0F, -128.0F}));
  EXPECT_EQ(FromFloats(v1::DATA_TYPE_FP8, {3}, std::vector{1.0F, 448.0F, NAN}).data(),
            "\x38\x7e\x7f");
  const v1::Tensor narrow = FromInts({2}, std::vector<int32_t>{-1, 7});
  const v1::Tensor wide = FromInts({2}, std::vector<int64_t>{-1, 7});
  for (const v1::Tensor& tensor : {narrow, wide}) {
    EXPECT_TRUE(IsWellFormed(tensor, 1));
    EXPECT_EQ(ToFloats(tensor), (std::vector{-1.0F, 7.0F}));
  }
}

// Views of a request's tensors, and of outputs in `response`.
Tensors ViewsFor(const v1::AttendRequest& request, v1::AttendResponse& response) {
  Tensors views = {TensorView::Of(request.q()), TensorView::Of(request.k())};
  if (request.has_v()) views.v = TensorView::Of(request.v());
  const TensorView::Sizes& shape = views.q.shape;
  views.out = Allocate(views.q.dtype, {shape[0], shape[1], ValueDimOf(request, views)},
                       *response.mutable_out());
  views.lse = Allocate(v1::DATA_TYPE_F32, {shape[0], shape[1]}, *response.mutable_lse());
  return views;
}

TEST(Split, CutsASequenceExactlyWhenItDoesNotFitAlone) {
  const v1::AttendRequest request =
      test::ToRequest(test::Sample(test::MakeProblem(DType::kF32, 8, {{5, 5}}, 2, 2), 0));
  v1::AttendResponse response;
  const Tensors views = ViewsFor(request, response);
  for (PartLimits limits{.bytes = 5000, .sequences = 1}; limits.bytes < 5400; ++limits.bytes) {
    bool whole = false;
    AttendInParts(request, views, limits, {}, [&](const v1::AttendRequest&, const Tensors& part) {
      whole = part.k.shape == views.k.shape;
      return absl::CancelledError();
    }).IgnoreError();
    EXPECT_EQ(Fits(request, views, limits), whole) << limits.bytes;
  }
}

TEST(Split, RandomBatchesGiveTheWholeResultInPartsThatFit) {
  const test::ServerProcess server;
  const Client client(server.address());
  std::atomic<int> parts = 0;
  for (uint32_t seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    test::Sample sample(test::RandomProblem(DType::kF32, 24, seed % 2 == 0 ? 8 : 40, false, random),
                        seed);
    const PartLimits limits{.bytes = int64_t{12'000} << seed % 8, .sequences = 2};
    const Pipeline pipeline = seed % 3 == 0 ? Pipeline{limits.bytes / 4, 4} : Pipeline();
    const v1::AttendRequest request = test::ToRequest(sample);
    v1::AttendResponse response;
    const auto send = [&](const v1::AttendRequest& part, const Tensors& views) {
      ++parts;
      EXPECT_TRUE(Fits(part, views, limits)) << "seed " << seed;
      return client.AttendViews(part, views);
    };
    ASSERT_OK(AttendInParts(request, ViewsFor(request, response), limits, pipeline, send).status());
    test::TakeOutputs(response, sample);
    EXPECT_OK(reference::Compare(sample)) << "seed " << seed;
  }
  EXPECT_GT(parts, 400);
}

TEST(Split, RefusesWhatItCannotCutSafely) {
  const test::Sample sample(test::MakeProblem(DType::kF32, 8, {{5, 5}}, 2, 2), 0);
  std::vector<v1::AttendRequest> requests(5, test::ToRequest(sample));
  requests[0].mutable_k()->mutable_data()->pop_back();
  requests[1].mutable_sequences(0)->set_keys(6);
  requests[2].mutable_options()->add_sinks(0);
  requests[3].set_v_dim_in_k(9);
  *requests[4].mutable_sequences(0)->mutable_mask() = MakeTensor(v1::DATA_TYPE_BOOL, {1, 1}, "x");
  const test::ServerProcess server({"--device", "cpu", "--max-message-bytes", "1MiB"});
  for (v1::AttendRequest& request : requests) {
    request.mutable_placement()->set_kernel(std::string(2 << 20, 'x'));  // So it cannot go whole.
    EXPECT_TRUE(absl::IsInvalidArgument(Client(server.address()).Attend(request).status()));
  }
}

}  // namespace
}  // namespace attnd::client
