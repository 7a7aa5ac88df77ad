// One cache over three servers.
#include "client/cpp/shard/sharding.h"

#include <array>
#include <csignal>
#include <future>

#include <gmock/gmock.h>

#include "attnd/sharded_pool.h"
#include "tests/client/fixture.h"

namespace attnd::test {
namespace {

using client::IsCacheLost;
using client::ShardedPool;
using testing::ElementsAre;
using testing::HasSubstr;

// The step that appends `values` to a sequence of a TinySpec pool, whose out is the mean of all.
v1::StepRequest Append(uint64_t sequence, int64_t position, const std::vector<float>& values) {
  v1::StepRequest step;
  v1::StepSequence& only = *step.mutable_batch()->add_sequences();
  only.set_sequence(sequence);
  only.set_queries(1);
  only.set_position(position);
  only.set_appended(std::ssize(values));
  *step.mutable_q() = Column({0});
  *step.mutable_k() = *step.mutable_v() = Column(values);
  return step;
}

TEST(ShardedResult, IsAsCoarseAsItsCoarsestPart) {
  std::vector<client::ShardStep> parts(3);
  parts[1].result.mutable_execution()->set_kernel_us(9);
  const auto joined = [&] { return ValueOf(client::JoinShards(parts, {})); };
  EXPECT_EQ(joined().kernel_us(), 9);
  parts[2].result.mutable_execution()->set_precision(v1::PRECISION_INT8);
  EXPECT_EQ(joined().precision(), v1::PRECISION_INT8);
}

class Sharding : public testing::Test {
 protected:
  // Gives the same steps to one server and to the shards, and has the reference judge both.
  void ExpectMatch(const Problem& problem, v1::PageOwner owner, int64_t range_tokens) {
    Sample sample(problem, 1);
    const Lease lease = ValueOf(Lease::Open(clients_[0]));
    Prefill whole(lease, sample, owner, 4, 2);
    const v1::PoolSpec& spec = whole.pool.spec();
    ShardedPool pool = ValueOf(range_tokens > 0 ? ShardedPool::ByKeys(clients_, spec, range_tokens)
                                                : ShardedPool::ByHeads(clients_, spec));
    const v1::StepResponse single = ValueOf(clients_[0].Step(whole.step));
    v1::StepRequest& step = whole.step;
    for (v1::StepSequence& sequence : *step.mutable_batch()->mutable_sequences()) {
      if (sequence.sequence() != 0) sequence.set_sequence(ValueOf(pool.CreateSequences(1))[0]);
    }
    const v1::StepResponse sharded = ValueOf(pool.Step(step));
    EXPECT_OK(CompareStep(sharded, sample));
    if (problem.dtype == DType::kF32) {
      EXPECT_LT(ErrorOf(sharded.out(), single.out()), 1e-5);
    }

    // The next layer uses the same batch, and appends before it attends.
    step.clear_batch();
    step.set_layer(1);
    v1::StepRequest append = step;
    append.clear_q();
    append.clear_want_lse();
    EXPECT_FALSE(ValueOf(pool.Step(append)).has_out());
    step.clear_k();
    step.clear_v();
    EXPECT_OK(CompareStep(pool.Step(step), sample));
  }

  ShardedPool Tiny(int64_t range_tokens, int64_t pages, int layers = 1) const {
    const v1::PoolSpec spec = TinySpec(v1::PAGE_OWNER_SERVER, 1, pages, layers);
    return ValueOf(ShardedPool::ByKeys(clients_, spec, range_tokens));
  }

  static std::vector<int64_t> Lengths(ShardedPool& pool, uint64_t sequence) {
    const auto lengths = ValueOf(pool.Inspect(std::array{sequence})).sequences(0).lengths();
    return {lengths.begin(), lengths.end()};
  }

  Cluster cluster_;
  const std::vector<client::Client> clients_ = ValueOf(client::Client(cluster_.target()).Servers());
};

TEST_F(Sharding, BothKindsMatchOneServer) {
  std::mt19937 random(7);
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    const DType dtype = round % 4 == 3 ? DType::kBF16 : DType::kF32;
    Problem problem = RandomProblem(dtype, 16, 8, false, random, {20, 60});
    for (Sequence& sequence : problem.sequences) {
      sequence.query_position -= std::exchange(sequence.key_position, 0);
    }
    if (!problem.sinks.empty()) problem.batch_invariant = false;
    // Every other chunk starts where a range does.
    const int64_t range = round % 2 == 0 ? problem.rules.chunk.value_or(16) : 1 + random() % 25;
    ExpectMatch(problem, v1::PAGE_OWNER_SERVER, range);
    if (round % 3 != 0) continue;
    problem.kv_heads *= 4;
    problem.q_heads *= 4;
    for (std::vector<float>* values : {&problem.sinks, &problem.alibi_slopes}) {
      for (int head = 0; !values->empty() && std::ssize(*values) < problem.q_heads; ++head) {
        values->push_back((*values)[head] / 2);
      }
    }
    ExpectMatch(problem, round % 2 == 0 ? v1::PAGE_OWNER_SERVER : v1::PAGE_OWNER_CALLER, 0);
  }
}

TEST_F(Sharding, EachHeadKeepsItsScales) {
  v1::PoolSpec spec = TinySpec(v1::PAGE_OWNER_SERVER, 1, 1, 2);
  spec.set_dtype(v1::DATA_TYPE_INT8);
  spec.mutable_groups(0)->set_kv_heads(4);
  for (const float scale : {1, 1, 1, 1, 1, 2, 4, 8}) {
    spec.mutable_groups(0)->add_key_scales(1);
    spec.mutable_groups(0)->add_value_scales(scale);
  }
  ShardedPool pool = ValueOf(ShardedPool::ByHeads(clients_, spec));
  v1::StepRequest step = Append(ValueOf(pool.CreateSequences(1))[0], 0, {0});
  step.set_layer(1);
  *step.mutable_q() = *step.mutable_k() = *step.mutable_v() =
      client::FromFloats(v1::DATA_TYPE_F32, {1, 4, 1}, std::vector<float>(4, 5000));
  EXPECT_THAT(client::ToFloats(ValueOf(pool.Step(step)).out()), ElementsAre(127, 254, 508, 1016));
}

TEST_F(Sharding, ForksAndTruncatesAcrossRanges) {
  ShardedPool pool = Tiny(2, 8);
  const uint64_t parent = ValueOf(pool.CreateSequences(2))[1];
  EXPECT_FLOAT_EQ(OnlyValue(pool.Step(Append(parent, 0, {1, 2, 3, 4, 5, 6, 7}))), 4);
  std::vector<int64_t> free;
  for (const Pool& shard : pool.shards()) free.push_back(ValueOf(shard.Inspect()).free_pages(0));
  EXPECT_THAT(free, ElementsAre(5, 6, 6));

  const std::vector<uint64_t> child = ValueOf(pool.Fork(std::array{parent}));
  EXPECT_TRUE(absl::IsFailedPrecondition(pool.Truncate(child, std::array<int64_t, 1>{8})));
  ASSERT_OK(pool.Truncate(child, std::array<int64_t, 1>{3}));
  EXPECT_FLOAT_EQ(OnlyValue(pool.Step(Append(child[0], 3, {10, 14}))), 6);
  EXPECT_FLOAT_EQ(OnlyValue(pool.Step(Append(parent, 7, {12}))), 5);
  EXPECT_THAT(Lengths(pool, child[0]), ElementsAre(5));
  ASSERT_OK(pool.Release(child));
  EXPECT_TRUE(IsCacheLost(pool.Step(Append(child[0], 5, {1})).status()));
  EXPECT_EQ(ValueOf(pool.shards()[2].Inspect()).sequences(), 2);
}

TEST_F(Sharding, AStepThatOneServerRefusesChangesNothing) {
  ShardedPool pool = Tiny(2, 2, 2);
  const uint64_t one = ValueOf(pool.CreateSequences(1))[0];
  const absl::Status full = pool.Step(Append(one, 0, std::vector<float>(7))).status();
  EXPECT_TRUE(absl::IsResourceExhausted(full));
  EXPECT_THAT(full.message(), HasSubstr(clients_[2].address()));
  EXPECT_TRUE(absl::IsFailedPrecondition(pool.Step(Append(one, 2, {1})).status()));  // A gap.
  EXPECT_THAT(Lengths(pool, one), ElementsAre(0, 0));
  EXPECT_FLOAT_EQ(OnlyValue(pool.Step(Append(one, 0, {1, 2, 6}))), 3);
}

TEST_F(Sharding, AStepThatOneServerRefusesFreesNoWindowAndIgnoresOtherLayers) {
  for (const bool windowed : {false, true}) {
    v1::PoolSpec spec = TinySpec(v1::PAGE_OWNER_SERVER, 1, 6, 2);
    if (windowed) spec.mutable_groups(0)->set_window_left(1);
    ShardedPool pool = ValueOf(ShardedPool::ByKeys(clients_, spec, 6));
    const uint64_t one = ValueOf(pool.CreateSequences(1))[0];
    const auto step = [&](int layer, int position, int tokens) {
      v1::StepRequest request = Append(one, position, std::vector<float>(tokens));
      request.set_layer(layer);
      request.mutable_batch()->mutable_sequences(0)->set_query_position(position);
      return pool.Step(request).status();
    };
    ASSERT_OK(step(0, 0, windowed ? 4 : 5));
    ASSERT_OK(step(1, 0, 4));
    EXPECT_TRUE(absl::IsResourceExhausted(step(1, 4, 20)));
    EXPECT_THAT(Lengths(pool, one), ElementsAre(windowed ? 4 : 5, 4));
    EXPECT_THAT(ValueOf(pool.shards()[0].Inspect()).free_pages(), ElementsAre(windowed ? 2 : 1));
  }
}

TEST_F(Sharding, ATruncateThatOneWindowRefusesChangesNothing) {
  v1::PoolSpec spec = TinySpec(v1::PAGE_OWNER_SERVER, 1, 8);
  spec.mutable_groups(0)->set_window_left(1);
  ShardedPool pool = ValueOf(ShardedPool::ByKeys(clients_, spec, 4));
  const std::vector<uint64_t> one = ValueOf(pool.CreateSequences(1));
  for (int at = 0; at < 6; ++at) ASSERT_OK(pool.Step(Append(one[0], at, {2.0F * at})).status());
  EXPECT_TRUE(absl::IsFailedPrecondition(pool.Truncate(one, std::array<int64_t, 1>{1})));
  EXPECT_THAT(Lengths(pool, one[0]), ElementsAre(6));
  ASSERT_OK(pool.Truncate(one, std::array<int64_t, 1>{4}));
  EXPECT_FLOAT_EQ(OnlyValue(pool.Step(Append(one[0], 4, {20}))), 13);
  EXPECT_EQ(ValueOf(pool.shards()[0].Inspect()).sequences(), 1);
}

TEST_F(Sharding, AStepInDoubtCanBeSentAgainWithItsNumber) {
  ShardedPool pool = Tiny(1, 4);
  const uint64_t one = ValueOf(pool.CreateSequences(1))[0];
  v1::StepRequest step = Append(one, 0, {1, 2, 6});
  step.mutable_order()->set_number(client::NextWriteNumber());
  cluster_.At(clients_[0].address()).Signal(SIGSTOP);
  const client::CallOptions briefly = {.timeout = absl::Milliseconds(200)};
  EXPECT_TRUE(Eventually([&] { return !clients_[0].GetStatus(briefly).ok(); }));
  const absl::Status late = pool.Step(step, briefly).status();
  auto again = std::async(std::launch::async, [&] { return pool.Step(step); });
  // The others do not wait for the first.
  EXPECT_TRUE(Eventually([&] { return ValueOf(pool.shards()[2].Inspect()).free_pages(0) == 3; }));
  cluster_.At(clients_[0].address()).Signal(SIGCONT);
  EXPECT_THAT(late.message(), HasSubstr("truncate"));
  EXPECT_FLOAT_EQ(OnlyValue(again.get()), 3);
  EXPECT_THAT(Lengths(pool, one), ElementsAre(3));
}

TEST_F(Sharding, RefusesWhatItCannotDealAndIsLostWithAServer) {
  const auto says = [](const auto& result, const char* words) {
    EXPECT_THAT(result.status().message(), HasSubstr(words));
  };
  const v1::PoolSpec spec = TinySpec(v1::PAGE_OWNER_SERVER);
  says(ShardedPool::ByHeads(clients_, spec), "kv_heads is 1");
  says(ShardedPool::ByKeys({}, spec, 1), "servers is empty");
  says(ShardedPool::ByKeys(clients_, spec, 0), "range_tokens is 0");
  says(ShardedPool::ByKeys(clients_, TinySpec(v1::PAGE_OWNER_CALLER), 1), "PAGE_OWNER_SERVER");
  ShardedPool pool = Tiny(1, 4);
  const uint64_t one = ValueOf(pool.CreateSequences(1))[0];
  const v1::StepRequest good = Append(one, 0, {1, 2, 3});
  says(pool.Step({}), "batch is missing");
  says(pool.Step(Append(one, -1, {1})), "position is -1");
  v1::StepRequest step = good;
  step.set_layer(9);
  says(pool.Step(step), "layer is 9");
  *(step = good).mutable_v() = Column({1});
  says(pool.Step(step), "v has 1 tokens");
  (step = good).mutable_fused();
  says(pool.Step(step), "fused");
  (step = good).mutable_options()->add_sinks(0);
  step.mutable_options()->set_batch_invariant(true);
  says(pool.Step(step), "batch_invariant with sinks");

  cluster_.Kill(clients_[1].address());
  EXPECT_TRUE(IsCacheLost(pool.Step(good).status()));
}

}  // namespace
}  // namespace attnd::test
