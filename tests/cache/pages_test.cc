// Pools whose block tables are the caller's: slots, tables, and moving pages.
#include <cmath>
#include <numeric>

#include "attnd/tensor.h"
#include "tests/rig/rig.h"
#include "tests/support/machine.h"

namespace attnd::test {
namespace {

using testing::ElementsAre;
using Ints = std::vector<int64_t>;

// One query over `keys` keys in `table`, after writing `numbers` to `slots`.
v1::StepRequest CallerStep(uint64_t pool, int64_t keys, const Ints& table, const Ints& slots = {},
                           const std::vector<float>& numbers = {}, uint64_t number = 0) {
  auto request = FromText<v1::StepRequest>(
      Substitute("batch { pool: $0 sequences { queries: 1 keys: $1 } } order { number: $2 }", pool,
                 keys, number));
  v1::GroupTables& tables = *request.mutable_batch()->add_tables();
  *tables.mutable_block_table() = client::FromInts({1, std::ssize(table)}, table);
  *request.mutable_q() = RampTensor({0});
  if (slots.empty()) return request;
  *tables.mutable_slots() = client::FromInts({std::ssize(slots)}, slots);
  *request.mutable_k() = *request.mutable_v() = RampTensor(numbers);
  return request;
}

absl::Status WriteRamp(const Caller& caller, uint64_t pool, const Ints& pages,
                       const std::vector<float>& numbers, uint64_t number) {
  auto request =
      FromText<v1::WritePagesRequest>(Substitute("pool: $0 order { number: $1 }", pool, number));
  request.mutable_pages()->Assign(pages.begin(), pages.end());
  *request.mutable_k() = *request.mutable_v() = RampTensor(numbers);
  return caller.Send("WritePages", request.SerializeAsString()).status();
}

class CallersPool : public testing::Test {
 protected:
  Rig rig_;
  const uint64_t pool_ =
      rig_.CreatePool(rig_.lease, RampPool("CALLER", "layers: 0 page_size: 2 pages: 3"));
};

TEST_F(CallersPool, SlotMinusOneWritesNothing) {
  ASSERT_OK(rig_.Step(CallerStep(pool_, 0, {}, {4, 5}, {5, 5}, 1)).status());
  EXPECT_THAT(MeansOf(rig_.Step(CallerStep(pool_, 2, {2}, {0, -1, -1}, {1, 9, 9}, 2))),
              ElementsAre(5));
  EXPECT_THAT(MeansOf(rig_.Step(CallerStep(pool_, 1, {0}))), ElementsAre(1));
}

TEST_F(CallersPool, OnlyEntriesWithVisibleKeysMatter) {
  ASSERT_OK(WriteRamp(rig_, pool_, {0, 2, 1}, {NAN, NAN, NAN, 2, 4, NAN}, 1));
  StepStream stream = rig_.OpenStream();
  v1::StepRequest request = CallerStep(pool_, 7, {-7, 1LL << 32, 2, 1, 1 << 30});
  request.mutable_options()->set_window_left(1);
  EXPECT_THAT(MeansOf(stream.Step(request)), ElementsAre(3));
  request.clear_batch();
  request.mutable_options()->set_window_left(3);
  EXPECT_THAT(stream.Step(request).status(), Fails(Code::kInvalidArgument, "block_table[0, 1] is"));
}

TEST_F(CallersPool, EachWritersNumbersMustRise) {
  ASSERT_OK(rig_.Step(CallerStep(pool_, 1, {0}, {0}, {1}, 7)).status());
  EXPECT_THAT(MeansOf(rig_.Step(CallerStep(pool_, 1, {0}, {0}, {9}, 7))), ElementsAre(1));
  EXPECT_THAT(rig_.Step(CallerStep(pool_, 1, {0}, {1}, {9}, 7)).status(),
              Fails(Code::kAborted, "a different write"));
  EXPECT_THAT(WriteRamp(rig_, pool_, {0}, {9, 9}, 6),
              Fails(Code::kAborted, "writer 0 has already"));
  ASSERT_OK(WriteRamp(rig_, pool_, {0}, {2, 4}, 8));
  ASSERT_OK(WriteRamp(rig_, pool_, {0}, {9, 9}, 8));
  v1::StepRequest other = CallerStep(pool_, 2, {0}, {1}, {6}, 1);
  other.mutable_order()->set_writer(77);
  EXPECT_THAT(MeansOf(rig_.Step(other)), ElementsAre(4));
}

TEST_F(CallersPool, ACopyCoversEveryLayerOfItsGroup) {
  const uint64_t pool = rig_.CreatePool(
      rig_.lease,
      RampPool("CALLER", "layers: [0, 2] page_size: 1 pages: 3") +
          "groups { layers: 1 kv_heads: 1 key_dim: 4 value_dim: 4 page_size: 1 pages: 3 }");
  const auto step = [&](int layer, v1::StepRequest request) {
    request.set_layer(layer);
    request.mutable_batch()->mutable_tables(0)->set_group(layer % 2);
    return MeansOf(rig_.Step(request)).at(0);
  };
  for (const int layer : {0, 1, 2})
    step(layer, CallerStep(pool, 1, {0}, {0}, {10.0F + layer}, 1 + layer));
  ASSERT_OK(
      rig_.Try("CopyPages",
               Substitute("pool: $0 sources: [0, 0] targets: [2, 1] order { number: 4 }", pool)));
  EXPECT_EQ(step(0, CallerStep(pool, 2, {1, 2})), 10);
  EXPECT_EQ(step(1, CallerStep(pool, 2, {1, 2})), 0);
  EXPECT_EQ(step(2, CallerStep(pool, 2, {1, 2})), 12);
}

TEST_F(CallersPool, ScalesApplyToWhatIsStored) {
  const uint64_t pool = rig_.CreatePool(
      rig_.lease,
      "owner: PAGE_OWNER_CALLER dtype: DATA_TYPE_FP8 groups { layers: [1, 0] kv_heads: 1 key_dim: "
      "4 "
      "value_dim: 4 page_size: 2 pages: 1 key_scales: [8, 0.25] value_scales: [8, 0.5] }");
  v1::StepRequest request = CallerStep(pool, 2, {0}, {0, 1}, {0, 1}, 1);
  *request.mutable_q() = RampTensor({0.25});
  request.mutable_options()->set_scale(1);
  EXPECT_THAT(MeansOf(rig_.Step(request)), ElementsAre(0.731F));
  const auto pages =
      rig_.Get<v1::ReadPagesResponse>("ReadPages", Substitute("pool: $0 pages: 0", pool));
  EXPECT_THAT(client::ToFloats(pages.k()), ElementsAre(0, 0, 0, 0, 4, 4, 4, 4));
  EXPECT_THAT(client::ToFloats(pages.v()), ElementsAre(0, 0, 0, 0, 2, 2, 2, 2));
}

TEST_F(CallersPool, ACacheMovesBetweenServers) {
  // The second is large enough to be moved in several chunks.
  for (const auto& [page_size, v_in_k] : {std::pair{3, true}, std::pair{12'000, false}}) {
    Problem problem = MakeProblem(DType::kBF16, 128, {{2, 3 * page_size}}, 4, 2);
    problem.value_dim = 64;
    problem.v_in_k = v_in_k;
    Sample sample(problem, 0);
    const v1::AttendRequest whole = ToRequest(sample);
    const std::string spec = Substitute(
        "owner: PAGE_OWNER_CALLER dtype: DATA_TYPE_BF16 groups { layers: 0 kv_heads: 2 key_dim: "
        "128 "
        "value_dim: 64 v_in_k: $0 page_size: $1 pages: 4 }",
        v_in_k, page_size);
    const uint64_t here = rig_.CreatePool(rig_.lease, spec);
    Ints slots(3 * page_size);
    std::iota(slots.begin(), slots.end(), page_size);
    v1::StepRequest append = CallerStep(here, 0, {}, slots, {}, 1);
    append.clear_q();
    *append.mutable_k() = whole.k();
    *append.mutable_v() = whole.v();
    if (v_in_k) append.clear_v();
    ASSERT_OK(rig_.Step(append).status());
    const auto pages =
        rig_.Get<v1::ReadPagesResponse>("ReadPages", Substitute("pool: $0 pages: [1, 2, 3]", here));
    ASSERT_TRUE(pages.k().SerializeAsString() == whole.k().SerializeAsString());
    ASSERT_TRUE(pages.v().SerializeAsString() == whole.v().SerializeAsString());

    Rig other;
    const uint64_t there = other.CreatePool(other.lease, spec);
    auto write = FromText<v1::WritePagesRequest>(
        Substitute("pool: $0 pages: [3, 0, 2] order { number: 1 }", there));
    *write.mutable_k() = pages.k();
    if (pages.has_v()) *write.mutable_v() = pages.v();
    ASSERT_OK(other.Send("WritePages", write.SerializeAsString()).status());
    v1::StepRequest attend = CallerStep(there, 3 * page_size, {3, 0, 2});
    attend.mutable_batch()->mutable_sequences(0)->set_queries(2);
    attend.set_want_lse(true);
    *attend.mutable_q() = whole.q();
    TakeOutputs(other.Call<v1::AttendResponse>("Step", attend).value(), sample);
    EXPECT_OK(reference::Compare(sample));
  }
}

// Writes two pages, copies one, appends to a fourth, and attends. It returns
// the outputs, and then all that the pool holds.
std::string ExercisePool(const Caller& caller, Sample sample) {
  const Problem& problem = sample.problem;
  const int64_t page_size = problem.sequences[0].keys / 3;
  const uint64_t pool = caller.CreatePool(
      caller.OpenLease(),
      Substitute(
          "owner: PAGE_OWNER_CALLER dtype: DATA_TYPE_F16 groups { layers: [1, 0] kv_heads: $0 "
          "key_dim: $1 value_dim: $2 page_size: $3 pages: 4 }",
          problem.kv_heads, problem.key_dim, problem.value_dim, page_size));
  const v1::AttendRequest whole = ToRequest(sample);
  const auto rows = [](v1::Tensor tensor, int64_t first, int64_t count) {
    const int64_t row_bytes = std::ssize(tensor.data()) / tensor.shape(0);
    tensor.set_data(tensor.data().substr(first * row_bytes, count * row_bytes));
    tensor.set_shape(0, count);
    return tensor;
  };
  auto write = FromText<v1::WritePagesRequest>(
      Substitute("pool: $0 pages: [3, 1] order { number: 1 }", pool));
  *write.mutable_k() = rows(whole.k(), 0, 2 * page_size);
  *write.mutable_v() = rows(whole.v(), 0, 2 * page_size);
  EXPECT_OK(caller.Send("WritePages", write.SerializeAsString()).status());
  EXPECT_OK(caller.Try("CopyPages",
                       Substitute("pool: $0 sources: 1 targets: 2 order { number: 2 }", pool)));
  Ints slots(page_size);
  std::iota(slots.begin(), slots.end(), 0);
  v1::StepRequest step = CallerStep(pool, 3 * page_size, {3, 2, 0}, slots, {}, 3);
  step.mutable_batch()->mutable_sequences(0)->set_queries(problem.sequences[0].queries);
  *step.mutable_options() = whole.options();
  step.set_want_lse(true);
  *step.mutable_q() = whole.q();
  *step.mutable_k() = rows(whole.k(), 2 * page_size, page_size);
  *step.mutable_v() = rows(whole.v(), 2 * page_size, page_size);
  const v1::StepResponse response = caller.Step(step).value();
  TakeOutputs(response.out(), response.lse(), sample);
  EXPECT_OK(reference::Compare(sample, 16));
  std::string all = response.out().data();
  for (const int layer : {0, 1}) {
    all += caller
               .SendText("ReadPages",
                         Substitute("pool: $0 layer: $1 pages: [0, 1, 2, 3]", pool, layer))
               .value();
  }
  return all;
}

TEST(Cmgs, GiveTheSameBitsAsOneDomain) {
  const ServerProcess one({"--device", "cpu", "--cpu-threads", "1"});
  const ServerProcess four({"--device", "cpu", "--cpu-threads", "8"},
                           {std::string("HWLOC_SYNTHETIC=") + kA64fxShape});
  const Caller on_one(one.address());
  const Caller on_four(four.address());
  const v1::Topology topology = on_four.GetStatus().devices(0).topology();
  EXPECT_EQ(topology.domain_kind(), "CMG");
  EXPECT_EQ(topology.domains_size(), 4);
  for (const int32_t kv_heads : {1, 2, 7, 8}) {
    for (const int32_t queries : {1, 40}) {
      Problem problem = MakeProblem(DType::kF16, 40, {{queries, 3 * 701}}, 2 * kv_heads, kv_heads);
      problem.value_dim = 27;
      problem.batch_invariant = true;
      const Sample sample(problem, 0);
      EXPECT_TRUE(ExercisePool(on_four, sample) == ExercisePool(on_one, sample)) << kv_heads;
    }
  }
}

}  // namespace
}  // namespace attnd::test
