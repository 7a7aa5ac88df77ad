// Groups with types of their own, and pages that hold their own scales.
#include <cmath>

#include "attnd/tensor.h"
#include "tests/rig/rig.h"
#include "tests/support/machine.h"

namespace attnd::test {
namespace {

using testing::ElementsAre;

constexpr const char* kRecord =
    "groups { layers: 1 kv_heads: 1 key_dim: 576 value_dim: 512 v_in_k: true page_size: 2 pages: 3 "
    "dtype: DATA_TYPE_FP8 mla_record: true }";

// One query over the two keys of `page`, to which it first writes `numbers` unless they are empty.
v1::StepRequest PageStep(uint64_t pool, int32_t page, const std::vector<float>& numbers = {}) {
  v1::StepRequest request = RampStep(pool, 0, 0, numbers, 1);
  *request.mutable_batch() = FromText<v1::StepBatch>(
      Substitute("pool: $0 sequences { queries: 1 keys: 2 } tables {}", pool));
  v1::GroupTables& tables = *request.mutable_batch()->mutable_tables(0);
  *tables.mutable_block_table() = client::FromInts({1, 1}, std::vector{page});
  *tables.mutable_slots() = client::FromInts({2}, std::vector{2 * page, 2 * page + 1});
  return request;
}

class Scales : public testing::Test {
 protected:
  uint64_t NewPool(const std::string& group, const std::string& others = "") const {
    return rig_.CreatePool(rig_.lease,
                           RampPool("CALLER", "layers: 0 page_size: 2 pages: 3 " + group) + others);
  }
  v1::ReadPagesResponse Read(uint64_t pool, int page, int layer = 0) const {
    return rig_.Get<v1::ReadPagesResponse>(
        "ReadPages", Substitute("pool: $0 pages: $1 layer: $2", pool, page, layer));
  }
  static v1::WritePagesRequest Writing(uint64_t pool, int page, const v1::ReadPagesResponse& read) {
    return FromText<v1::WritePagesRequest>(
        Substitute("pool: $0 pages: $1 order { number: 9 } $2", pool, page, read.DebugString()));
  }

  Rig rig_;
};

TEST_F(Scales, AGroupWithNoneGivenKeepsAnyMagnitude) {
  for (const auto& [type, last_code] : {std::pair{"FP8", 448.0F}, {"INT8", 127.0F}}) {
    const uint64_t pool = NewPool(Substitute("dtype: DATA_TYPE_$0", type));
    const float out =
        client::ToFloats(rig_.Step(PageStep(pool, 1, {1e-4F, 3e4F})).value().out()).front();
    EXPECT_NEAR(out, 1.5e4, 0.1);
    const v1::ReadPagesResponse page = Read(pool, 1);
    EXPECT_THAT(client::ToFloats(page.k()), testing::Each(last_code));
    EXPECT_THAT(page.k_scales().shape(), ElementsAre(2, 1));
    for (const v1::Tensor& scales : {page.k_scales(), page.v_scales()}) {
      EXPECT_THAT(client::ToFloats(scales), ElementsAre(1e-4F / last_code, 3e4F / last_code));
    }
  }
}

TEST_F(Scales, TheyAreCopiedAndMovedWithTheirPages) {
  const uint64_t here = NewPool("dtype: DATA_TYPE_INT8");
  ASSERT_OK(rig_.Step(PageStep(here, 0, {2, 6})).status());
  ASSERT_OK(rig_.Try("CopyPages",
                     Substitute("pool: $0 sources: 0 targets: 2 order { number: 2 }", here)));
  EXPECT_THAT(MeansOf(rig_.Step(PageStep(here, 2))), ElementsAre(4));
  const uint64_t there = NewPool("dtype: DATA_TYPE_INT8");
  ASSERT_OK(rig_.Send("WritePages", Writing(there, 1, Read(here, 2)).SerializeAsString()).status());
  EXPECT_THAT(MeansOf(rig_.Step(PageStep(there, 1))), ElementsAre(4));
}

TEST_F(Scales, PagesWithoutTheirScalesOrWithOthersAreRefused) {
  const uint64_t scaled = NewPool("dtype: DATA_TYPE_FP8");
  const uint64_t fixed = NewPool("dtype: DATA_TYPE_FP8 key_scales: 1 value_scales: 1");
  EXPECT_FALSE(Read(fixed, 0).has_k_scales());
  rig_.ExpectRefusals(
      "WritePages", Writing(scaled, 0, Read(fixed, 0)),
      {{"", "k_scales is missing"},
       {"", "create the pool with key_scales and value_scales of 1"},
       {"k_scales { dtype: 1 shape: [2, 1] data: '12345678' }", "v_scales is missing"},
       {"k_scales { dtype: 2 }", "k_scales.dtype is DATA_TYPE_F16"},
       {"k_scales { dtype: 1 shape: [1, 1] }", "k_scales.shape[0] (tokens) is 1"},
       {"k { dtype: 1 }", "k.dtype is DATA_TYPE_F32, but its group's"}});
  rig_.ExpectRefusals("WritePages", Writing(fixed, 0, Read(scaled, 0)),
                      {{"", "k_scales is set, but the layer's group keeps no such scales"}});
}

TEST_F(Scales, AnFp8GroupWithOneKindHasScalesOfOneForTheOther) {
  const uint64_t pool = NewPool("dtype: DATA_TYPE_FP8 key_scales: 0.5");
  ASSERT_OK(rig_.Step(PageStep(pool, 0, {3, 3})).status());
  const v1::ReadPagesResponse page = Read(pool, 0);
  EXPECT_THAT(client::ToFloats(page.k()), testing::Each(6));
  EXPECT_THAT(client::ToFloats(page.v()), testing::Each(3));
  EXPECT_FALSE(page.has_v_scales());
}

TEST_F(Scales, ARecordTravelsAsItsBytes) {
  const uint64_t pool = NewPool("", kRecord);
  v1::StepRequest step = PageStep(pool, 0, {0, 0});
  step.set_layer(1);
  step.mutable_batch()->mutable_tables(0)->set_group(1);
  step.clear_v();
  *step.mutable_q() = client::FromFloats(v1::DATA_TYPE_BF16, {1, 1, 576}, std::vector<float>(576));
  *step.mutable_k() =
      client::FromFloats(v1::DATA_TYPE_BF16, {2, 1, 576}, std::vector<float>(2 * 576, 896));
  EXPECT_THAT(client::ToFloats(rig_.Step(step).value().out()), testing::Each(896));

  const v1::ReadPagesResponse page = Read(pool, 0, 1);
  EXPECT_THAT(page.k().shape(), ElementsAre(2, 1, 656));
  EXPECT_FALSE(page.has_v() || page.has_k_scales());
  const std::string record = std::string(512, '\x7e') + BytesIn(std::vector<float>(4, 2)) +
                             BytesIn(std::vector<uint16_t>(64, 0x4460));
  EXPECT_EQ(page.k().data(), record + record);
  v1::WritePagesRequest write = Writing(pool, 2, page);
  write.set_layer(1);
  ASSERT_OK(rig_.Send("WritePages", write.SerializeAsString()).status());
  EXPECT_EQ(Read(pool, 2, 1).k().data(), record + record);
}

TEST_F(Scales, APoolCountsThemAndDescribesItsGroups) {
  const v1::Pool pool = rig_.InspectPool(NewPool("dtype: DATA_TYPE_INT8 pages: 128", kRecord));
  EXPECT_EQ(pool.bytes(), 256 * 2 * (kRampDim + 4) + RoundUp(6 * 656, 256));
  EXPECT_EQ(pool.spec().dtype(), v1::DATA_TYPE_F32);
  EXPECT_EQ(pool.spec().groups(0).dtype(), v1::DATA_TYPE_INT8);
  EXPECT_TRUE(pool.spec().groups(1).mla_record());
}

TEST_F(Scales, AStepHasItsGroupsType) {
  rig_.ExpectRefusals("Step", PageStep(NewPool("dtype: DATA_TYPE_F16"), 0),
                      {{"", "q.dtype is DATA_TYPE_F32, but its group's is DATA_TYPE_F16"}});
}

TEST_F(Scales, MalformedGroupsAreRefused) {
  const auto good = FromText<v1::CreatePoolRequest>(
      Substitute("lease: $0 spec { owner: 1 dtype: 1 $1 }", rig_.lease, kRecord));
  for (const auto& [change, words] :
       Cases{{"dtype: DATA_TYPE_BOOL", "groups[0].dtype is DATA_TYPE_BOOL"},
             {"dtype: DATA_TYPE_INT8", "mla_record is set, so"},
             {"dtype: DATA_TYPE_UNSPECIFIED", "mla_record is set, so"},
             {"v_in_k: false", "mla_record is set, so"},
             {"key_dim: 512", "mla_record is set, so"},
             {"value_dim: 576", "mla_record is set, so"},
             {"key_scales: 1", "key_scales must be empty, as mla_record is set"}}) {
    v1::CreatePoolRequest request = good;
    MergeText(change, *request.mutable_spec()->mutable_groups(0));
    rig_.ExpectRefusals("CreatePool", request, {{"", words}});
  }
}

TEST(ScaledPages, AreTunedOnAMachineWithSeveralHomes) {
  const OtherMachine machine("numa:2 l3:2 core:1 pu:1");
  const Rig rig;
  const auto tuned = rig.Get<v1::TuneResponse>(
      "Tune",
      "batch { dtype: DATA_TYPE_BF16 q_heads: 3 kv_heads: 3 key_dim: 5 value_dim: 3 "
      "sequences { queries: 1 keys: 20 } } page_size: 3 kv_dtype: DATA_TYPE_INT8");
  EXPECT_THAT(tuned.tuning().classes(0).shape_class(), testing::StartsWith("decode bf16/int8"));
}

}  // namespace
}  // namespace attnd::test
