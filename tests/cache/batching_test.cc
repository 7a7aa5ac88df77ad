// Short calls share launches and pass long ones, each sequence meets the kernel that suits it, and
// each device gets work.
#include "kernels/reference/run.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

using testing::ElementsAre;

class Batching : public testing::Test {
 protected:
  // A step of a new sequence in a new pool, whose answer is `number`.
  v1::StepRequest NewStep(float number, const std::string& shape = "page_size: 2") {
    const uint64_t pool =
        rig_.CreatePool(rig_.lease, RampPool("SERVER", "layers: 0 pages: 9 " + shape));
    return RampStep(pool, rig_.CreateSequence(rig_.lease, pool), 0,
                    {number - 1, number, number + 1}, 1);
  }

  // Returns when they all wait behind a held step.
  std::vector<std::future<StepResult>> Queue(const std::vector<v1::StepRequest>& requests) {
    blocker_ = rig_.HeldStep(NewStep(0));
    std::vector<std::future<StepResult>> results;
    for (const v1::StepRequest& request : requests) {
      results.push_back(rig_.StepLater(request));
      EXPECT_TRUE(rig_.Reaches(kDepth, static_cast<double>(results.size())));
    }
    return results;
  }

  Rig rig_;
  std::future<StepResult> blocker_;
};

TEST_F(Batching, AnIdleDeviceRunsACallAlone) {
  EXPECT_EQ(rig_.Step(NewStep(1)).value().execution().batched_calls(), 1);
}

TEST_F(Batching, WaitingStepsOfManyPoolsShareLaunches) {
  std::vector<v1::StepRequest> requests;
  requests.reserve(kMaxCaches + 2);
  for (int i = 0; i < kMaxCaches + 2; ++i) requests.push_back(NewStep(static_cast<float>(i)));
  requests[1].set_want_lse(true);
  requests[2].clear_q();
  requests.push_back(NewStep(kMaxCaches + 2, "page_size: 3"));
  auto results = Queue(requests);
  rig_.Resume();
  for (int i = 0; i < std::ssize(results); ++i) {
    const StepResult result = results[i].get();
    ASSERT_OK(result.status());
    EXPECT_EQ(result->has_lse(), i == 1);
    if (i == 2) continue;  // With no q it has no options either, so it is of another kind.
    EXPECT_THAT(MeansOf(result), ElementsAre(i));
    EXPECT_EQ(result->execution().batched_calls(), i <= kMaxCaches ? kMaxCaches : 1);
  }
  EXPECT_EQ(rig_.Metric(R"(attnd_batch_calls_count{device="$0"})"), 5);
  EXPECT_EQ(rig_.Metric(R"(attnd_batch_calls_sum{device="$0"})"), kMaxCaches + 4);
  EXPECT_EQ(rig_.Metric(R"(attnd_batch_sequences_sum{device="$0"})"), kMaxCaches + 3);
}

TEST_F(Batching, AFailedLaunchIsTriedAgainCallByCall) {
  auto results = Queue({NewStep(1), NewStep(2)});
  rig_.device.failing_runs = 3;  // The blocker, the shared launch, and its first call.
  rig_.Resume();
  EXPECT_FALSE(results[0].get().ok());
  EXPECT_THAT(MeansOf(results[1].get()), ElementsAre(2));
}

TEST_F(Batching, ACancelledCallLeavesTheRestOfItsBatchAlone) {
  const v1::StepRequest doomed = NewStep(3);
  auto results = Queue({NewStep(1), NewStep(2)});
  const std::stop_source stop;
  auto cancelled = rig_.StepLater(doomed, {.stop = stop.get_token()});
  ASSERT_TRUE(rig_.Reaches(kDepth, 3));
  stop.request_stop();
  ASSERT_TRUE(rig_.Reaches(kDepth, 2));
  EXPECT_TRUE(absl::IsCancelled(cancelled.get().status()));
  rig_.Resume();
  EXPECT_EQ(results[0].get().value().execution().batched_calls(), 2);
  EXPECT_THAT(MeansOf(results[1].get()), ElementsAre(2));
  EXPECT_EQ(rig_.InspectSequence(doomed.batch().sequences(0).sequence()).lengths(0), 0);
}

TEST_F(Batching, SmallAttendsGiveTheSameBitsTogetherAsAlone) {
  std::vector<Sample> samples;
  std::vector<std::string> alone;
  for (const Lengths& lengths : {Lengths{{1, 300}}, {{12, 20}, {2, 0}}, {{0, 3}, {3, 70}}}) {
    Problem problem = MakeProblem(DType::kBF16, 64, lengths, 4, 2);
    problem.batch_invariant = problem.rules.causal = true;
    reference::AddMask(problem, problem.sequences.back().keys / 2);
    samples.emplace_back(problem, samples.size());
    alone.push_back(
        rig_.Call<v1::AttendResponse>("Attend", ToRequest(samples.back())).value().out().data());
  }
  Queue({});
  std::vector<std::future<v1::AttendResponse>> results;
  results.reserve(samples.size());
  for (const Sample& sample : samples) {
    results.push_back(std::async(std::launch::async, [&] {
      return rig_.Call<v1::AttendResponse>("Attend", ToRequest(sample)).value();
    }));
  }
  ASSERT_TRUE(rig_.Reaches(kDepth, 3));
  rig_.Resume();
  for (size_t i = 0; i < samples.size(); ++i) {
    const v1::AttendResponse response = results[i].get();
    EXPECT_EQ(response.execution().batched_calls(), 3);
    EXPECT_TRUE(response.out().data() == alone[i]);
    TakeOutputs(response, samples[i]);
    EXPECT_OK(reference::Compare(samples[i]));
  }
}

// A process cannot open its own IPC handles, so the calls go straight to the worker.
TEST_F(Batching, CallsInTheDevicesMemoryShareALaunch) {
  engine::Worker& worker = *rig_.engine->workers().front();
  reference::DeviceCopies copies(*worker.runtime());
  struct Client {
    Sample sample;
    Tensors tensors;
    std::promise<absl::StatusOr<engine::Report>> report;
  };
  std::list<Client> clients;
  Queue({});
  for (const Lengths& lengths : {Lengths{{1, 300}}, {{12, 20}, {2, 0}}, {{0, 3}, {3, 70}}}) {
    const Problem problem = MakeProblem(DType::kBF16, 64, lengths, 4, 2);
    auto& [sample, tensors, report] = clients.emplace_back(Client{Sample(problem, clients.size())});
    sample.want_lse = false;
    sample.PrepareRun();
    tensors = {.q = copies.Upload(sample.q).value(),
               .k = copies.Upload(sample.k).value(),
               .v = copies.Upload(sample.v).value(),
               .out = copies.Upload(sample.out).value(),
               .memory = Memory::kDevice};
    const engine::Route route = rig_.engine->router().Choose(problem, {}).value().route;
    // The plans that a call carries are its own, and must not be used for the shared launch.
    worker.Submit({.work = engine::AttentionWork{&sample.problem, tensors, route,
                                                 worker.Plan(problem, route)},
                   .done = [promise = &report](const auto& result) { promise->set_value(result); }},
                  engine::Thread::kOther);
  }
  rig_.Resume();
  for (auto& [sample, tensors, report] : clients) {
    EXPECT_EQ(report.get_future().get().value().calls, 3);
    ASSERT_OK(copies.Download(tensors.out, sample.out));
    EXPECT_OK(reference::Compare(sample));
  }
}

TEST_F(Batching, DecodePassesALongCall) {
  const v1::StepRequest step = NewStep(5);
  const auto prefill = ToRequest(Sample(MakeProblem(DType::kF32, 1, {{1 << 19, 1 << 19}}), 0));
  const std::stop_source stop;
  auto held = rig_.Hold([&] {
    return std::async(std::launch::async, [&] {
      return rig_.Call<v1::StepResponse>("Attend", prefill, {.stop = stop.get_token()});
    });
  });
  rig_.device.hold_short = false;
  EXPECT_THAT(MeansOf(rig_.Step(step)), ElementsAre(5));
  stop.request_stop();
  EXPECT_TRUE(absl::IsCancelled(held.get().status()));
}

TEST_F(Batching, AMixedBatchRunsOnTwoKernels) {
  const auto kernel_of = [&](const Lengths& lengths, const std::string& named = "") {
    Sample sample(MakeProblem(DType::kF32, 64, lengths, 4, 2), 0);
    v1::AttendRequest request = ToRequest(sample);
    request.mutable_placement()->set_kernel(named);
    const auto response = rig_.Call<v1::AttendResponse>("Attend", request).value();
    TakeOutputs(response, sample);
    EXPECT_OK(reference::Compare(sample));
    return response.execution().kernel();
  };
  const std::string decode = kernel_of({{8, 900}});
  const std::string prefill = kernel_of({{9, 900}});
  EXPECT_THAT(decode, testing::EndsWith("-decode"));
  EXPECT_NE(prefill, decode);
  EXPECT_EQ(kernel_of({{9, 40}, {1, 900}, {0, 7}, {30, 30}}), decode + "+" + prefill);
  EXPECT_EQ(kernel_of({{9, 40}, {1, 900}}, decode), decode);

  const std::string shape =
      "dtype: DATA_TYPE_F32 q_heads: 4 kv_heads: 2 key_dim: 64 value_dim: 64 "
      "sequences { queries: 1 keys: 900 }";
  EXPECT_EQ(rig_.Get<v1::ExplainPlanResponse>("ExplainPlan", shape).kernel(), decode);
  EXPECT_EQ(
      rig_.Get<v1::ExplainPlanResponse>("ExplainPlan", shape + "sequences { queries: 9 }").kernel(),
      prefill);
}

// Two GPUs of one model, a third of another and a CPU, all played by the CPU.
RigOptions FourDevices() {
  const auto playing = [](const char* name, const char* model, const char* uuid) {
    return [=](DeviceInfo& device, auto&...) {
      device.name = name;
      device.model = model;
      device.uuid = uuid;
    };
  };
  return {.engine = {.memory = {.pool_bytes = 1 << 20}},
          .all_long = true,
          .projects = true,
          .others = {playing("cpu", "C", ""), playing("b:0", "B", "3"), playing("a:1", "A", "2")},
          .before_start = playing("a:0", "A", "1")};
}

TEST(Devices, PoolsAndWeightsAreSpreadAndOverflowToOtherGpus) {
  const Rig rig(FourDevices());
  const std::string lease = Substitute("lease: $0 ", rig.lease);
  const std::string spec = RampPool("SERVER", "layers: 0 page_size: 1024 pages: 12");  // 384 KiB.
  std::vector<std::string> devices;
  for (int i = 0; i < 6; ++i) {
    const uint64_t pool = rig.CreatePool(rig.lease, spec);
    const StepResult step =
        rig.Step(RampStep(pool, rig.CreateSequence(rig.lease, pool), 0, {7}, 1));
    EXPECT_THAT(MeansOf(step), ElementsAre(7));
    devices.push_back(step->execution().device());
  }
  EXPECT_THAT(devices, ElementsAre("a:0", "a:1", "a:0", "a:1", "b:0", "b:0"));
  EXPECT_THAT(rig.Try("CreatePool", lease + "spec { " + spec + " }"),
              Fails(Code::kResourceExhausted, "pools on a:0"));
  // The second is the largest, however each device pads it.
  for (const auto& [device, size] : {std::pair{"a:0", 4}, {"a:1", 1024}, {"a:0", 4}}) {
    const auto weight = rig.Get<v1::Weight>(
        "BeginUpload", lease + Substitute("spec { dtype: DATA_TYPE_F32 shape: [$0, $0] }", size));
    EXPECT_EQ(weight.spec().device(), device);
  }
}

TEST(Devices, StatelessCallsPassABusyDevice) {
  Rig rig(FourDevices());
  const std::string tensor = "dtype: DATA_TYPE_F32 data: '1234' shape: [1, 1]";
  const std::string attend = Substitute(
      "q { $0 shape: 1 } k { $0 shape: 1 } v { $0 shape: 1 } sequences { queries: 1 keys: 1 }",
      tensor);
  const auto attend_on = [&] {
    return rig.Get<v1::AttendResponse>("Attend", attend).execution().device();
  };
  auto held = rig.Hold([&] { return std::async(std::launch::async, attend_on); });
  EXPECT_EQ(attend_on(), "a:1");
  EXPECT_TRUE(Eventually([&] { return rig.engine->workers().back()->load() == 0; }));
  const std::string project = Substitute("x { $0 } inline_weight { $0 }", tensor);
  EXPECT_EQ(rig.Get<v1::ProjectResponse>("Project", project).execution().device(), "a:1");
  rig.Resume();
  EXPECT_EQ(held.get(), "a:0");
}

}  // namespace
}  // namespace attnd::test
