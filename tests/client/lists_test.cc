// Index lists, a bias, Select and pages' scales in messages. Python's tests cover them on views.
#include <array>

#include <gmock/gmock.h>

#include "tests/client/fixture.h"
#include "tests/client/region_buffer.h"

namespace attnd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Lists : public testing::Test {
 protected:
  static Sample Draw(const Lengths& lengths) {
    Problem problem = MakeProblem(DType::kF32, 64, lengths, 4, 2);
    problem.rules.causal = true;
    problem.lists = KeyLists{.entries = 40, .block = 2, .heads = 2};
    reference::AddBias(problem, DType::kF32);
    return {problem, 0};
  }

  // The step that appends all of a sample's keys to new sequences.
  static v1::StepRequest StepOf(const Prefill& prefill, const Sample& sample) {
    const v1::AttendRequest request = ToRequest(sample);
    v1::StepRequest step = prefill.step;
    *step.mutable_indices() = request.indices();
    *step.mutable_bias() = request.bias();
    return step;
  }

  const Service service_{{"--max-message-bytes", "1MiB"}};
};

TEST_F(Lists, TravelWholeAndInParts) {
  for (const Lengths& lengths : {Lengths{{3, 20}, {7, 7}}, Lengths{{2, 3000}, {90, 90}}}) {
    Sample sample = Draw(lengths);
    EXPECT_OK(AttendAndCompare(service_.client, sample));
    for (const v1::PageOwner owner : {v1::PAGE_OWNER_CALLER, v1::PAGE_OWNER_SERVER}) {
      const Prefill prefill(service_.lease, sample, owner, 16);
      EXPECT_OK(CompareStep(service_.client.Step(StepOf(prefill, sample)), sample));
    }
  }
}

TEST_F(Lists, MayAloneLieInARegion) {
  Sample sample = Draw({{3, 20}, {7, 7}});
  RegionBuffer buffer(
      ValueOf(client::ShareHost(service_.lease.state(), 1 << 20, client::Budget({}))));
  const Prefill prefill(service_.lease, sample, v1::PAGE_OWNER_SERVER, 16);
  v1::AttendRequest request = ToRequest(sample);
  v1::StepRequest step = StepOf(prefill, sample);
  buffer.Place(*request.mutable_indices());
  buffer.Place(*step.mutable_bias());
  ASSERT_OK(buffer.region().Fence());  // The client must then stamp the slices anew.
  const v1::AttendResponse response = ValueOf(service_.client.Attend(request));
  EXPECT_OK(CompareOutputs(response.out(), response.lse(), sample));
  EXPECT_OK(CompareStep(service_.client.Step(step), sample));
}

TEST_F(Lists, AreKeptByAStreamWhileStepsFitAMessage) {
  v1::PoolSpec spec = TinySpec(v1::PAGE_OWNER_SERVER, 4, 8, 2);
  spec.mutable_groups(0)->set_v_in_k(true);
  const Pool pool = ValueOf(Pool::Create(service_.lease, spec));
  const client::Sequence sequence = OneSequence(service_.lease, pool);
  v1::StepRequest attend = MeanStep(pool, sequence, 0, {2, 9, 4, 7});
  *attend.mutable_k() = attend.v();
  attend.clear_v();
  v1::StepRequest select = attend;
  *select.mutable_q() = Column({1});
  select.mutable_select()->set_count(2);
  *select.mutable_select()->mutable_weights() =
      client::FromFloats(v1::DATA_TYPE_F32, {1, 1}, std::array{1.0F});
  client::StepStream stream(service_.client);
  EXPECT_THAT(client::ToFloats(ValueOf(stream.Step(select)).out()), ElementsAre(1, 3));

  select.clear_k();
  select.mutable_select()->set_keep(true);
  EXPECT_FALSE(ValueOf(stream.Step(select)).has_out());
  attend.set_layer(1);
  attend.set_use_selection(true);
  EXPECT_EQ(OnlyValue(stream.Step(attend)), 8);

  v1::StepRequest large = MeanStep(pool, sequence, 4, std::vector<float>(300'000));
  large.set_use_selection(true);
  EXPECT_THAT(stream.Step(large).status().message(), HasSubstr("cannot share a selection"));
}

TEST_F(Lists, AreRefusedInTheSettingsOfACallOnViews) {
  const v1::AttendRequest request = ToRequest(Draw({{3, 20}}));
  v1::AttendRequest settings;
  *settings.mutable_indices() = request.indices();
  EXPECT_THAT(service_.client.AttendViews(settings, {}).status().message(),
              HasSubstr("among the views"));
}

TEST(Pages, NeverTravelWithoutTheirScales) {
  const Service service;
  v1::PoolSpec spec = TinySpec(v1::PAGE_OWNER_CALLER, 1);
  spec.mutable_groups(0)->set_dtype(v1::DATA_TYPE_INT8);
  const Pool pool = ValueOf(Pool::Create(service.lease, spec));
  ASSERT_OK(service.client.Step(SlotStep(pool, 254)).status());
  const std::array<int64_t, 1> page = {0};
  v1::ReadPagesResponse read = ValueOf(pool.ReadPages(0, page));
  EXPECT_THAT(client::ToFloats(read.v()), ElementsAre(127));
  EXPECT_THAT(client::ToFloats(read.v_scales()), ElementsAre(2));

  using client::TensorView;
  EXPECT_THAT(pool.WritePages(0, page, read.k(), read.v()).message(), HasSubstr("k_scales"));
  EXPECT_THAT(pool.ReadPages(0, page, TensorView::Of(read.k()), TensorView::Of(read.v())).message(),
              HasSubstr("k_scales"));
  *read.mutable_v_scales() = client::FromFloats(v1::DATA_TYPE_F32, {1, 1}, std::array{3.0F});
  ASSERT_OK(pool.WritePages(0, page, read));
  v1::StepRequest attend = SlotStep(pool, 0);
  attend.clear_k();
  attend.clear_v();
  EXPECT_EQ(OnlyValue(service.client.Step(attend)), 381);
}

}  // namespace
}  // namespace attnd::test
