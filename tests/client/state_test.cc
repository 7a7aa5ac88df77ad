// What lives on the server and the calls that use it, when nothing goes wrong and when they must be
// split.
#include <array>
#include <numeric>
#include <thread>

#include <gmock/gmock.h>

#include "client/cpp/split/split_step.h"
#include "tests/client/fixture.h"

namespace attnd::test {
namespace {

using client::IsCacheLost;
using testing::ElementsAre;
using testing::HasSubstr;
using Pages = std::vector<int64_t>;

constexpr auto kCallers = v1::PAGE_OWNER_CALLER;
constexpr auto kServers = v1::PAGE_OWNER_SERVER;
const std::vector<std::string> kSmallMessages = {"--max-message-bytes", "1MiB"};

// Splits a step for `limits`, and gives `send` each part as a whole request.
absl::StatusOr<v1::StepResponse> StepInParts(const v1::StepRequest& step, client::PartLimits limits,
                                             const auto& send) {
  ATTND_ASSIGN(const client::Tensors views, client::ViewsOf(step));
  const auto join = [&](const client::Batch& batch, v1::StepRequest part,
                        const client::Tensors& own) {
    *part.mutable_batch() = *batch;
    if (own.q)
      *(part.has_fused() ? part.mutable_fused()->mutable_hidden() : part.mutable_q()) =
          client::MessageOf(own.q);
    if (own.k) *part.mutable_k() = client::MessageOf(own.k);
    if (own.v) *part.mutable_v() = client::MessageOf(own.v);
    return send(part);
  };
  client::GrownSequences grown;
  return client::StepInParts({client::SettingsOf(step), step.batch(), views}, limits, join, grown);
}

TEST(Objects, FreeWhatTheyOwn) {
  Service service;
  {
    Pool pool = ValueOf(Pool::Create(service.lease, TinySpec(kServers)));
    EXPECT_EQ(pool.spec().device(), "cpu");
    EXPECT_EQ(ValueOf(Pool::Borrow(service.lease, pool.handle())).spec().groups(0).pages(), 8);
    auto sequences = ValueOf(client::Sequence::Create(service.lease, pool, 5));
    sequences.erase(sequences.begin());
    EXPECT_EQ(ValueOf(pool.Inspect()).sequences(), 4);
    ASSERT_OK(sequences[0].Release());
    EXPECT_TRUE(IsCacheLost(sequences[0].Inspect().status()));
    ASSERT_OK(client::Sequence::ReleaseAll(std::span(sequences).first(3)));
    EXPECT_EQ(ValueOf(pool.Inspect()).sequences(), 1);
    EXPECT_GT(service.PoolBytes(), 0);
  }
  EXPECT_TRUE(Eventually([&] { return service.PoolBytes() == 0; }));

  const Pool orphan = ValueOf(Pool::Create(service.lease, TinySpec(kServers)));
  service.lease = ValueOf(Lease::Open(service.client));
  EXPECT_TRUE(IsCacheLost(orphan.Inspect().status()));
  EXPECT_OK(service.lease.status());
  ASSERT_OK(service.lease.Close());
  EXPECT_TRUE(IsCacheLost(service.lease.status()));
  EXPECT_FALSE(IsCacheLost(absl::NotFoundError("no such kernel")));
}

TEST(Sequences, ForkAndTruncateBetweenUnaryAndStreamedSteps) {
  const Service service;
  const Pool pool = ValueOf(Pool::Create(service.lease, TinySpec(kServers)));
  const client::Sequence parent = OneSequence(service.lease, pool);
  client::StepStream stream(service.client);
  EXPECT_FLOAT_EQ(OnlyValue(stream.Step(MeanStep(pool, parent, 0, {1, 2, 3}))), 2);
  const client::Sequence child = ValueOf(parent.Fork());
  EXPECT_FLOAT_EQ(OnlyValue(service.client.Step(MeanStep(pool, child, 3, {10}))), 4);
  EXPECT_FLOAT_EQ(OnlyValue(service.client.Step(MeanStep(pool, parent, 3, {6}))), 3);
  ASSERT_OK(parent.Truncate(1));
  EXPECT_TRUE(absl::IsFailedPrecondition(stream.Step(MeanStep(pool, parent, 4, {0})).status()));
  EXPECT_FLOAT_EQ(OnlyValue(stream.Step(MeanStep(pool, parent, 1, {9}))), 5);

  const auto beams = ValueOf(client::Sequence::ForkAll(
      service.lease, std::array{child.handle(), parent.handle(), child.handle()}));
  ASSERT_OK(client::Sequence::TruncateAll(
      service.client, std::array{beams[0].handle(), beams[1].handle()}, Pages{3, 0}));
  EXPECT_THAT(LengthsOf(beams[0]), ElementsAre(3));
  EXPECT_THAT(LengthsOf(beams[1]), ElementsAre(0));
  EXPECT_THAT(LengthsOf(beams[2]), ElementsAre(4));
}

TEST(Steps, WithTheCallersNumberCanBeSentAgain) {
  const Service service;
  const Pool pool = ValueOf(Pool::Create(service.lease, TinySpec(kServers)));
  const client::Sequence sequence = OneSequence(service.lease, pool);
  v1::StepRequest step = MeanStep(pool, sequence, 0, {1, 3});
  step.mutable_order()->set_number(client::NextWriteNumber());
  for (int i = 0; i < 2; ++i) EXPECT_FLOAT_EQ(OnlyValue(service.client.Step(step)), 2);
  ASSERT_OK(sequence.Truncate(0));
  EXPECT_TRUE(absl::IsAborted(service.client.Step(step).status()));
}

TEST(Steps, OfManyThreadsShareACallersPool) {
  const Service service;
  const Pool pool = ValueOf(Pool::Create(service.lease, TinySpec(kCallers, 4, 8, 4)));
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int layer = 0; layer < 4; ++layer) {
    threads.emplace_back([&, layer] {
      client::StepStream stream(service.client);
      for (int round = 0; round < 50; ++round) {
        const auto value = static_cast<float>(round);
        v1::StepRequest step = SlotStep(pool, value);
        step.set_layer(layer);
        const auto response = layer % 2 == 0 ? stream.Step(step) : service.client.Step(step);
        ASSERT_OK(response.status());
        EXPECT_EQ(OnlyValue(response), value);
      }
    });
  }
}

TEST(Steps, NeedABatch) {
  const Service service;
  EXPECT_THAT(service.client.Step({}).status().message(), HasSubstr("batch"));
  EXPECT_THAT(client::StepStream(service.client).Step({}).status().message(), HasSubstr("batch"));
}

// The client copies these fields by name, and would drop one that was added.
TEST(Requests, HaveTheFieldsThatTheClientKnows) {
  EXPECT_EQ(v1::StepRequest::descriptor()->field_count(), 14);
  EXPECT_EQ(v1::Select::descriptor()->field_count(), 5);
  EXPECT_EQ(v1::FusedStep::descriptor()->field_count(), 11);
  EXPECT_EQ(v1::ProjectRequest::descriptor()->field_count(), 6);
  EXPECT_EQ(v1::StepBatch::descriptor()->field_count(), 6);
  EXPECT_EQ(v1::StepSequence::descriptor()->field_count(), 7);
}

TEST(RawStream, ExchangesBorrowedBytes) {
  const Service service;
  const Pool pool = ValueOf(Pool::Create(service.lease, TinySpec(kCallers)));
  v1::StepRequest step = SlotStep(pool, 7);
  step.mutable_order()->set_number(1);
  step.mutable_order()->set_writer(1);
  const std::string bytes = step.SerializeAsString();
  const std::array pieces = {std::string_view(bytes).substr(0, 9), std::string_view(),
                             std::string_view(bytes).substr(9)};
  client::RawStepStream stream(service.client);
  EXPECT_FALSE(stream.Exchange(std::span(pieces).first(1)).ok());
  EXPECT_FALSE(stream.open());
  v1::StepResponse response;
  std::string answer;
  for (const std::string_view piece : ValueOf(stream.Exchange(pieces))) answer += piece;
  ASSERT_TRUE(response.ParseFromString(answer));
  EXPECT_EQ(OnlyValue(response), 7);
  EXPECT_TRUE(stream.open());
}

TEST(Pages, AreWrittenCopiedAndReadInRuns) {
  const Service service(kSmallMessages);
  constexpr int64_t kCount = 40'000;
  for (const bool v_in_k : {false, true}) {
    Problem problem = MakeProblem(DType::kF32, 4, {{0, 2 * kCount}});
    problem.v_in_k = v_in_k;
    const v1::AttendRequest data = ToRequest(Sample(problem, 0));
    const Pool pool =
        ValueOf(Pool::Create(service.lease, SpecFor(problem, kCallers, 2, 2 * kCount)));
    Pages first(kCount);
    Pages second(kCount);
    std::iota(first.rbegin(), first.rend(), 0);
    std::iota(second.begin(), second.end(), kCount);
    ASSERT_OK(pool.WritePages(0, first, data.k(), data.v()));
    ASSERT_OK(pool.CopyPages(0, first, second));
    const v1::ReadPagesResponse read = ValueOf(pool.ReadPages(0, second));
    EXPECT_TRUE(read.k().SerializeAsString() == data.k().SerializeAsString());
    EXPECT_TRUE(read.v().SerializeAsString() == data.v().SerializeAsString());

    EXPECT_THAT(pool.WritePages(0, first, Column({1}), data.v()).message(), HasSubstr("k must be"));
    EXPECT_THAT(pool.ReadPages(3, first).status().message(), HasSubstr("layer"));
    second.back() = first.front();
    EXPECT_THAT(pool.CopyPages(0, first, second).message(), HasSubstr("also a source"));
    first.back() = first.front();
    EXPECT_THAT(pool.WritePages(0, first, data.k(), data.v()).message(), HasSubstr("twice"));
  }
}

TEST(LargeSteps, OfRandomBatchesGiveTheWholeResultInPartsThatFit) {
  const Service service;
  int parts = 0;
  for (uint32_t seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    Problem problem = RandomProblem(DType::kF32, 24, seed % 3 == 0 ? 8 : 40, false, random);
    for (Sequence& sequence : problem.sequences) sequence.key_position = 0;
    Sample sample(problem, seed);
    const Prefill prefill(service.lease, sample, seed % 2 == 0 ? kCallers : kServers, 1 + seed % 7);
    const client::PartLimits limits{.bytes = int64_t{24'000} << seed % 5 * 2, .sequences = 2};
    const auto send = [&](const v1::StepRequest& part) {
      ++parts;
      auto response = service.client.Step(part);
      EXPECT_LE(std::max(part.ByteSizeLong(), response.value_or(v1::StepResponse()).ByteSizeLong()),
                limits.bytes);
      return response;
    };
    EXPECT_OK(CompareStep(StepInParts(prefill.step, limits, send), sample)) << "seed " << seed;
  }
  EXPECT_GT(parts, 200);
}

TEST(LargeSteps, Of513TokensAnd32HeadsWorkWholeAndSplit) {
  Problem problem = MakeProblem(DType::kBF16, 128, {{513, 513}}, 32, 32);
  problem.rules.causal = true;
  Sample sample(problem, 0);
  for (const auto& arguments : {std::vector<std::string>(), kSmallMessages}) {
    const Service service(arguments);
    for (const v1::PageOwner owner : {kCallers, kServers}) {
      Prefill prefill(service.lease, sample, owner, 16, 3);
      EXPECT_OK(CompareStep(service.client.Step(prefill.step), sample, 64));
      client::StepStream stream(service.client);
      for (const int layer : {1, 2}) {
        prefill.step.set_layer(layer);
        EXPECT_OK(CompareStep(stream.Step(prefill.step), sample, 64));
        prefill.step.clear_batch();
      }
    }
  }
}

TEST(LargeSteps, ThatAreRefusedChangeNothing) {
  const Service service(kSmallMessages);
  const Pool pool = ValueOf(Pool::Create(service.lease, TinySpec(kServers, 1000, 250, 2)));
  const client::Sequence sequence = OneSequence(service.lease, pool);
  const auto step = [&](int layer, int64_t position, int tokens) {
    v1::StepRequest request = MeanStep(pool, sequence, position, std::vector<float>(tokens, 1));
    request.set_layer(layer);
    return service.client.Step(request).status();
  };
  for (const int layer : {0, 1}) ASSERT_OK(step(layer, 0, 5));
  EXPECT_TRUE(absl::IsResourceExhausted(step(0, 5, 300'000)));
  EXPECT_THAT(LengthsOf(sequence), ElementsAre(5, 5));
  EXPECT_THAT(ValueOf(pool.Inspect()).free_pages(), ElementsAre(249));
  // A wrong position is no licence to cut.
  EXPECT_TRUE(absl::IsFailedPrecondition(step(0, 2, 200'000)));
  EXPECT_THAT(LengthsOf(sequence), ElementsAre(5, 5));

  ASSERT_OK(step(0, 5, 1));
  EXPECT_TRUE(absl::IsResourceExhausted(step(1, 5, 300'000)));
  EXPECT_THAT(LengthsOf(sequence), ElementsAre(6, 5));
  EXPECT_THAT(ValueOf(pool.Inspect()).free_pages(), ElementsAre(249));
}

TEST(LargeSteps, ThatAreRefusedLateAreUndone) {
  const Service service({"--max-sequences", "256"});
  const Pool pool = ValueOf(Pool::Create(service.lease, TinySpec(kServers, 1, 280, 2)));
  const auto sequences = ValueOf(client::Sequence::Create(service.lease, pool, 300));
  v1::StepRequest step = MeanStep(pool, sequences[0], 0, {1});
  ASSERT_OK(service.client.Step(step).status());
  step.set_layer(1);
  for (const client::Sequence& sequence : std::span(sequences).subspan(1)) {
    v1::StepSequence& added = *step.mutable_batch()->add_sequences();
    added.set_sequence(sequence.handle());
    added.set_appended(1);
  }
  *step.mutable_k() = *step.mutable_v() = Column(std::vector<float>(300));
  EXPECT_THAT(service.client.Step(step).status().message(), HasSubstr("the pool is full"));
  EXPECT_THAT(LengthsOf(sequences[0]), ElementsAre(1, 0));
  EXPECT_THAT(ValueOf(pool.Inspect()).free_pages(), ElementsAre(279));
}

TEST(LargeSteps, ThatAreRefusedWriteNothingToACallersPool) {
  const Service service(kSmallMessages);
  const Prefill prefill(service.lease, Sample(MakeProblem(DType::kF32, 64, {{1, 4000}}), 0),
                        kCallers, 4000);
  Pages slots(4000);
  std::iota(slots.begin(), slots.end(), 0);
  for (const int64_t last : {0, 1 << 20}) {
    slots.back() = last;
    v1::StepRequest step = prefill.step;
    *step.mutable_batch()->mutable_tables(0)->mutable_slots() = client::FromInts({4000}, slots);
    EXPECT_TRUE(absl::IsInvalidArgument(service.client.Step(step).status()));
  }
  v1::StepRequest step = prefill.step;
  step.clear_k();
  step.clear_v();
  EXPECT_THAT(client::ToFloats(ValueOf(service.client.Step(step)).out()), testing::Each(0));
}

TEST(LargeSteps, NeedNoMoreOfAWindowsPagesThanWholeOnes) {
  const Service service(kSmallMessages);
  v1::PoolSpec spec = TinySpec(kServers, 1000, 201);
  spec.mutable_groups(0)->set_window_left(9);
  const Pool pool = ValueOf(Pool::Create(service.lease, spec));
  const client::Sequence sequence = OneSequence(service.lease, pool);
  for (int chunk = 0; chunk < 5; ++chunk) {
    const std::vector values(200'000, static_cast<float>(chunk));
    EXPECT_FLOAT_EQ(
        OnlyValue(service.client.Step(MeanStep(pool, sequence, chunk * 200'000, values))), chunk);
  }
}

TEST(LargeSteps, ThatCannotBeCutSafelyAreRefused) {
  const Service service;
  const Sample sample(MakeProblem(DType::kF32, 8, {{5, 5}}), 0);
  std::vector steps(6, Prefill(service.lease, sample, kCallers, 4).step);
  steps[0].mutable_k()->mutable_data()->pop_back();
  steps[1].mutable_batch()->mutable_sequences(0)->set_queries(6);
  *steps[2].mutable_batch()->mutable_sequences(0)->mutable_mask() =
      client::MakeTensor(v1::DATA_TYPE_BOOL, {1, 1}, "x");
  *steps[3].mutable_batch()->mutable_tables(0)->mutable_slots() = client::FromInts({1}, Pages{0});
  steps[4].mutable_batch()->add_sequences();
  *steps[5].mutable_v() = Column({1});
  const auto send = [](const auto&) { return absl::InternalError("a part was sent"); };
  for (const v1::StepRequest& step : steps) {
    EXPECT_TRUE(absl::IsInvalidArgument(StepInParts(step, {1, 1}, send).status()));
  }
}

TEST(Weights, AreFreedWithTheirObjectOrAFailedUpload) {
  const Service service({"--max-weight-bytes", "1MiB"});
  const v1::Tensor matrix = Normal({8, 4});
  v1::ProjectRequest request;
  *request.mutable_x() = Normal({1, 4});
  v1::WeightSpec spec;
  {
    const Weight weight = ValueOf(Weight::Upload(service.lease, matrix));
    EXPECT_EQ(service.WeightBytes(), weight.bytes());
    request.set_weight(weight.handle());
    spec = weight.spec();
  }
  EXPECT_EQ(spec.device(), "cpu");
  EXPECT_TRUE(IsCacheLost(service.client.Project(request).status()));

  const std::array half = {std::string_view(matrix.data()).substr(64)};
  EXPECT_TRUE(absl::IsFailedPrecondition(Weight::UploadBytes(service.lease, spec, half).status()));
  EXPECT_THAT(Weight::Upload(service.lease, matrix, Normal({4})).status().message(),
              HasSubstr("bias must be [8]"));
  v1::Tensor deep = Column({1});
  deep.add_shape(1);
  EXPECT_THAT(Weight::UploadTable(service.lease, deep).status().message(),
              HasSubstr("one to three dimensions"));
  EXPECT_TRUE(
      absl::IsResourceExhausted(Weight::Upload(service.lease, Normal({600, 600})).status()));
  EXPECT_TRUE(Eventually([&] { return service.WeightBytes() == 0; }));
}

TEST(Projections, GiveTheWholeResultWhicheverTensorIsTooLarge) {
  const Service service(kSmallMessages);
  for (const auto& [tokens, inputs, outputs] : std::vector<std::array<int64_t, 3>>{
           {1, 1, 1}, {900, 600, 5}, {900, 5, 600}, {3, 700, 900}, {0, 700, 900}, {40, 9000, 50}}) {
    SCOPED_TRACE(absl::StrCat(tokens, " x ", inputs, " to ", outputs));
    const v1::ProjectRequest whole = RandomProjection(tokens, inputs, outputs);
    const Weight weight =
        ValueOf(Weight::Upload(service.lease, whole.inline_weight(), whole.bias()));
    v1::ProjectRequest resident;
    *resident.mutable_x() = whole.x();
    resident.set_weight(weight.handle());
    const client::Client stranger(service.server.address());
    for (const auto& response : {service.client.Project(whole), service.client.Project(resident),
                                 stranger.Project(resident)}) {
      ASSERT_OK(response.status());
      EXPECT_THAT(response->y().shape(), ElementsAre(tokens, outputs));
      EXPECT_LT(ErrorOf(response->y(), whole), 1e-5);
    }
  }
}

TEST(Projections, LeaveRoomInTheQueueForTheCpusScratch) {
  const Service service({"--max-queue-bytes", "2MiB"});
  const v1::ProjectRequest request = RandomProjection(100'000, 1, 1);
  EXPECT_LT(ErrorOf(ValueOf(service.client.Project(request)).y(), request), 1e-5);
}

TEST(Projections, ThatAreMalformedAreRefusedAtAnySize) {
  const Service service(kSmallMessages);
  for (const int64_t inputs : {4, 100'000}) {
    std::vector bad(6, RandomProjection(3, inputs, 5));
    bad[0].mutable_x()->mutable_data()->pop_back();
    bad[1].mutable_inline_weight()->set_shape(0, -5);
    *bad[2].mutable_bias() = Normal({4});
    *bad[3].mutable_x() = Normal({3, inputs + 1});
    bad[4].clear_inline_weight();
    bad[5].clear_x();
    for (const v1::ProjectRequest& request : bad) {
      const absl::Status status = service.client.Project(request).status();
      EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    }
  }
}

// A layer of 2/1 heads of 8 between hidden states of 300, and a batch for it.
class FusedSteps : public testing::Test {
 protected:
  // Has the step take hidden states in place of q, k and v.
  v1::StepRequest Fuse(v1::StepRequest step, bool with_positions = false) const {
    step.clear_q();
    step.clear_k();
    step.clear_v();
    step.clear_want_lse();
    v1::FusedStep& fused = *step.mutable_fused();
    *fused.mutable_hidden() = Normal({problem_.query_rows(), 300});
    fused.set_qkv_weight(qkv_.handle());
    fused.set_out_weight(out_.handle());
    fused.set_k_norm(norm_.handle());
    fused.set_norm_epsilon(0.5F);
    fused.set_rotary(rotary_.handle());
    fused.set_interleaved(true);
    if (!with_positions) return step;
    Pages positions(problem_.query_rows());
    std::iota(positions.rbegin(), positions.rend(), 0);
    *step.mutable_batch()->mutable_positions() =
        client::FromInts({problem_.query_rows()}, positions);
    return step;
  }

  const Service service_{kSmallMessages};
  Problem problem_ = MakeProblem(DType::kF32, 8, {{30, 30}, {70, 70}, {21, 21}, {22, 22}}, 2, 1);
  const Weight qkv_ = ValueOf(Weight::Upload(service_.lease, Normal({32, 300}, 0.05F)));
  const Weight out_ = ValueOf(Weight::Upload(service_.lease, Normal({300, 16})));
  const Weight norm_ = ValueOf(Weight::UploadTable(service_.lease, Normal({8})));
  const Weight rotary_ = ValueOf(Weight::UploadTable(service_.lease, Normal({2000, 6})));
};

TEST_F(FusedSteps, GiveTheWholeResultInPartsThatFit) {
  constexpr client::PartLimits kLimits = {.bytes = 64'000, .sequences = 2};
  reference::AddMask(problem_, 20);
  for (const v1::PageOwner owner : {kCallers, kServers}) {
    for (const bool with_positions : {false, true}) {
      problem_.rules.causal = owner == kServers;
      const Prefill prefill(service_.lease, Sample(problem_, 0), owner, 4, 2);
      v1::StepRequest step = Fuse(prefill.step, with_positions);
      const v1::StepResponse whole = ValueOf(service_.client.Step(step));
      EXPECT_EQ(whole.execution().projections_size(), 2);
      step.set_layer(1);
      const auto send = [&](const v1::StepRequest& part) {
        EXPECT_LE(part.ByteSizeLong(), kLimits.bytes);
        return service_.client.Step(part);
      };
      const auto parts = StepInParts(step, kLimits, send);
      ASSERT_OK(parts.status());
      EXPECT_LT(ErrorOf(parts->out(), whole.out()), 1e-5);
    }
  }
}

TEST_F(FusedSteps, LargerThanAMessageAreSplitOrLeaveNoTrace) {
  problem_ = MakeProblem(DType::kF32, 8, {{5, 5}, {1900, 1900}}, 2, 1);
  const Prefill prefill(service_.lease, Sample(problem_, 0), kServers, 16, 2);
  v1::StepRequest step = Fuse(prefill.step);
  client::StepStream stream(service_.client);
  EXPECT_THAT(stream.Step(step).status().message(), HasSubstr("no token sees a later one"));
  step.mutable_options()->set_causal(true);
  // Only the last part reaches past the rotary table.
  v1::StepRequest late = Fuse(step, true);
  late.mutable_batch()->mutable_positions()->mutable_data()->back() = 1;
  EXPECT_THAT(stream.Step(late).status().message(), HasSubstr("positions"));
  for (const auto& sequence : prefill.sequences)
    EXPECT_THAT(LengthsOf(sequence), ElementsAre(0, 0));

  const v1::Tensor first = ValueOf(stream.Step(step)).out();
  EXPECT_THAT(first.shape(), ElementsAre(1905, 300));
  step.clear_batch();
  step.set_layer(1);
  EXPECT_EQ(ErrorOf(ValueOf(stream.Step(step)).out(), first), 0);
  EXPECT_THAT(LengthsOf(prefill.sequences[1]), ElementsAre(1900, 1900));
}

}  // namespace
}  // namespace attnd::test
