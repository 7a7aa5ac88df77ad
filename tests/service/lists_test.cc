// Attend with index lists and a bias.
#include "attnd/tensor.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

absl::Status SendAndCompare(const Rig& rig, const v1::AttendRequest& request, Sample& sample) {
  const auto response = rig.Call<v1::AttendResponse>("Attend", request);
  if (!response.ok()) return response.status();
  TakeOutputs(*response, sample);
  return reference::Compare(sample);
}

TEST(Lists, ProblemsThatDifferOnlyInThemHaveTheirOwnPlans) {
  const Rig rig;
  for (const std::optional<KeyLists> lists :
       {std::optional<KeyLists>(), {{3}}, {{40}}, {{3, 8, 2}}, {std::nullopt}}) {
    Problem problem = MakeProblem(DType::kF32, 8, {{20, 90}, {1, 50}}, 4, 2);
    problem.lists = lists;
    Sample sample(problem, 1);
    EXPECT_OK(SendAndCompare(rig, ToRequest(sample), sample));
  }
}

TEST(Lists, ABiasBroadcastsOverEachDimensionAndMayLeaveOutLeadingOnes) {
  const Rig rig;
  for (int has = 0; has < 16; ++has) {
    Problem problem = MakeProblem(DType::kBF16, 8, {{3, 9}, {5, 7}}, 4, 2);
    reference::AddBias(problem, has % 3 == 0 ? DType::kF32 : DType::kBF16,
                       {(has & 8) != 0, (has & 4) != 0, (has & 2) != 0, (has & 1) != 0});
    Sample sample(problem, has);
    v1::AttendRequest request = ToRequest(sample);
    auto& shape = *request.mutable_bias()->mutable_shape();
    while (!shape.empty() && shape[0] == 1) shape.erase(shape.begin());
    EXPECT_OK(SendAndCompare(rig, request, sample)) << has;
  }
}

TEST(Lists, TheyNameTheKeysOfAPartByPosition) {
  const Rig rig;
  Problem problem = MakeProblem(DType::kF32, 8, {{1, 4}});
  problem.sequences[0].key_position = 100;
  problem.lists = KeyLists{1};
  Sample sample(problem, 2);
  v1::AttendRequest request = ToRequest(sample);
  EXPECT_OK(SendAndCompare(rig, request, sample));
  *request.mutable_indices() = client::FromInts({1, 1}, std::vector{99});
  rig.ExpectRefusals("Attend", request, {{"", "indices[0] has 99"}});
  request.mutable_sequences(0)->set_key_position(-1);
  rig.ExpectRefusals("Attend", request, {{"", "must not be negative with indices"}});
  EXPECT_THAT(rig.Try("ExplainPlan",
                      "dtype: 1 q_heads: 1 kv_heads: 1 key_dim: 8 value_dim: 8 sequences {} "
                      "options { index_block: 2 }"),
              Fails(Code::kInvalidArgument, "options.index_block is set"));
}

TEST(Lists, TheWorkingMemoryOfListsAndOfSelectIsCounted) {
  const Rig rig({.engine = {.memory = {.queue_bytes = 64 << 20}}});
  const DeviceInfo cpu{.topology = {.domains = {{.workers = 4}}}};
  const DeviceInfo gpu{.memory_bytes = int64_t{16} << 30, .uuid = "0"};
  engine::Admission::Reservation room(rig.engine->admission(),
                                      rig.engine->store().quotas().IdentityNamed(""));
  ASSERT_OK(room.Open(0));
  const engine::Requester requester{.reservation = &room};
  Problem problem = MakeProblem(DType::kF16, 1, {{1 << 10, 1 << 23}}, 64);
  EXPECT_OK(engine::AdmitSelect(cpu, problem, {.count = 2048}, requester));
  EXPECT_GT(room.bytes(), 0);
  EXPECT_OK(engine::AdmitSelect(gpu, problem, {.count = 16, .block = 128}, requester));
  EXPECT_THAT(engine::AdmitSelect(gpu, problem, {.count = 16, .block = 1}, requester),
              Fails(Code::kResourceExhausted, "Select's scores"));
  EXPECT_THAT(engine::AdmitSelect(gpu, MakeProblem(DType::kF16, 1, {{1 << 23, 1}}), {}, requester),
              Fails(Code::kResourceExhausted, "Select takes at most"));

  problem.lists = KeyLists{2048};
  EXPECT_OK(engine::AdmitLists(cpu, problem, requester));
  EXPECT_OK(engine::AdmitLists(gpu, problem, requester));
  problem.lists = KeyLists{.entries = 1, .block = 1 << 23};
  EXPECT_THAT(engine::AdmitLists(cpu, problem, requester),
              Fails(Code::kResourceExhausted, "--max-queue-bytes"));
  EXPECT_THAT(engine::AdmitLists(gpu, problem, requester),
              Fails(Code::kResourceExhausted, "the keys that indices can name"));
}

}  // namespace
}  // namespace attnd::test
