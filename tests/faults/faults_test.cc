// A device that runs out of memory, fails for good, is slow or hangs, and a client that gives up.
#include <csignal>
#include <thread>

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "attnd/tensor.h"
#include "server/engine/devices/devices.h"
#include "server/engine/devices/watched_device.h"
#include "tests/faulty/mishaps.h"
#include "tests/rig/rig.h"
#include "tests/support/forwarding_device.h"

namespace attnd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// A step of a new sequence in a new pool, whose answer is `number`.
v1::StepRequest NewStep(const Caller& caller, float number) {
  const uint64_t lease = caller.OpenLease();
  const uint64_t pool =
      caller.CreatePool(lease, RampPool("SERVER", "layers: 0 pages: 2 page_size: 2"));
  return RampStep(pool, caller.CreateSequence(lease, pool), 0, {number}, 1);
}

int64_t LengthAfter(const Caller& caller, const v1::StepRequest& step) {
  return caller.InspectSequence(step.batch().sequences(0).sequence()).lengths(0);
}

// Returns once they all wait behind a step that is held.
std::vector<std::future<StepResult>> Queue(Rig& rig, const std::vector<v1::StepRequest>& steps) {
  std::vector<std::future<StepResult>> results;
  for (const v1::StepRequest& step : steps) {
    results.push_back(rig.StepLater(step));
    EXPECT_TRUE(rig.Reaches(kDepth, static_cast<double>(results.size())));
  }
  return results;
}

TEST(Faults, OutOfMemoryRefusesOneCallOfALaunch) {
  Rig rig;
  const std::vector steps = {NewStep(rig, 1), NewStep(rig, 2)};
  auto blocker = rig.HeldStep(NewStep(rig, 0));
  auto results = Queue(rig, steps);
  rig.device.run_failure = Code::kResourceExhausted;
  rig.device.failing_runs = 3;  // The blocker, the shared launch, and its first call.
  rig.Resume();
  EXPECT_EQ(blocker.get().status().code(), Code::kResourceExhausted);
  EXPECT_EQ(results[0].get().status().code(), Code::kResourceExhausted);
  EXPECT_THAT(MeansOf(results[1].get()), ElementsAre(2));
  EXPECT_EQ(LengthAfter(rig, steps[0]), 0);
  EXPECT_THAT(MeansOf(rig.Step(steps[0])), ElementsAre(1));
  EXPECT_OK(rig.engine->fault().cause());
}

TEST(Faults, NothingThatWasRunningOrWaitingSucceedsAfterOne) {
  Rig rig;
  const std::vector steps = {NewStep(rig, 1), NewStep(rig, 2), NewStep(rig, 3)};
  const uint64_t pages =
      rig.CreatePool(rig.lease, RampPool("CALLER", "layers: 0 pages: 1 page_size: 2"));
  auto running = rig.HeldStep(steps[0]);
  auto waiting = Queue(rig, {steps[1], steps[2]});
  // The device goes on answering, and no call fails of itself.
  rig.device.broken = true;
  ASSERT_TRUE(Eventually([&] { return rig.engine->fault().declared(); }));
  rig.Resume();
  const auto refused = Fails(Code::kUnavailable, "has failed: the test broke the device");
  EXPECT_THAT(running.get().status(), refused);
  for (auto& result : waiting) EXPECT_THAT(result.get().status(), refused);
  for (const v1::StepRequest& step : steps) EXPECT_EQ(LengthAfter(rig, step), 0);
  EXPECT_THAT(rig.Try("ReadPages", Substitute("pool: $0 pages: 0", pages)), refused);
}

TEST(Faults, OneDuringTheChecksStopsTheStart) {
  const auto spoil = [](DeviceInfo&, DeviceControls& device) {
    device.broken = true;
    device.failing_runs = 1;
  };
  EXPECT_THAT([&] { RigServer({.before_start = spoil}); },
              testing::ThrowsMessage<std::exception>(HasSubstr("has failed")));
}

TEST(Faults, ALateCallThatStopsRunsAgainAndLandsOnce) {
  Rig rig({.engine = {.hang_limit = Seconds(1)}});
  const v1::StepRequest step = NewStep(rig, 1);
  const int before = rig.device.runs;
  auto late = rig.HeldStep(step);
  ASSERT_TRUE(Eventually([&] { return rig.device.runs >= before + 2; }));
  // Its first limit passes again, and the second is far longer.
  std::this_thread::sleep_for(Seconds(1.5));
  rig.Resume();
  EXPECT_THAT(MeansOf(late.get()), ElementsAre(1));
  EXPECT_EQ(rig.device.runs, before + 2);
  EXPECT_EQ(LengthAfter(rig, step), 1);
  EXPECT_OK(rig.engine->fault().cause());
}

TEST(Faults, ALongCallAndThoseBesideItHaveItsTime) {
  Rig rig({.engine = {.hang_limit = Seconds(1)}, .all_long = true});
  v1::StepRequest append = NewStep(rig, 2);
  append.clear_q();
  const v1::StepRequest step = NewStep(rig, 1);
  const int before = rig.device.runs;
  auto slow = rig.HeldStep(step);
  auto beside = rig.HeldStep(append);
  std::this_thread::sleep_for(Seconds(1.5));
  rig.Resume();
  EXPECT_THAT(MeansOf(slow.get()), ElementsAre(1));
  EXPECT_OK(beside.get().status());
  EXPECT_EQ(rig.device.runs, before + 2);
}

// As when a client gives up or dies between its headers and its message.
TEST(Faults, ACallWhoseRequestNeverCameIsNotAnEmptyOne) {
  Rig rig;
  grpc::ClientContext context;
  grpc::CompletionQueue queue;
  const auto call =
      grpc::GenericStub(rig.channel()).PrepareCall(&context, "/attnd.v1.Attnd/OpenLease", &queue);
  const auto await = [&queue] {
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
  };
  call->StartCall(&queue);
  await();
  call->WritesDone(&queue);
  await();
  EXPECT_TRUE(rig.Reaches(R"(attnd_calls_total{method="OpenLease"})", 2));
  EXPECT_EQ(rig.Metric("attnd_leases"), 1);
  context.TryCancel();
  grpc::Status status;
  call->Finish(&status, &queue);
  await();

  EXPECT_OK(rig.Send("OpenLease", "").status());
  EXPECT_EQ(rig.Metric("attnd_leases"), 2);
}

// Its allocations last for as long as `busy` says, and fail with the number of their segments.
class SlowToAllocate final : public ForwardingDevice {
 public:
  explicit SlowToAllocate(std::function<bool()> busy)
      : ForwardingDevice(nullptr), busy_(std::move(busy)) {}

  absl::StatusOr<std::unique_ptr<Buffer>> AllocateInHomes(
      int64_t /*bytes*/, std::span<const Segment> segments) override {
    Eventually([this] { return !busy_(); });
    return absl::ResourceExhaustedError(absl::StrCat(segments.size(), " segments"));
  }
  absl::Status Health() override { return absl::OkStatus(); }

 private:
  std::function<bool()> busy_;
};

TEST(Faults, AnAllocationCanHangOnAGpuButNotOnACpu) {
  for (const bool gpu : {false, true}) {
    const auto fault = std::make_shared<engine::Fault>();
    const auto end = engine::Clock::now() + Seconds(1.5);
    Backend backend{.device = {.uuid = gpu ? "0" : ""}};
    backend.runtime = std::make_shared<SlowToAllocate>(
        [&] { return gpu ? !fault->declared() : engine::Clock::now() < end; });
    engine::WatchedDevice device(backend, Seconds(0.5), fault);
    device.StartWatchdog();
    EXPECT_THAT(device.AllocateInHomes(1, std::vector<Segment>(3)).status(),
                Fails(gpu ? Code::kUnavailable : Code::kResourceExhausted,
                      gpu ? "has hung" : "3 segments"));
  }
}

// Its turn comes after three times the limit.
TEST(Faults, ACallThatOthersPassIsNeitherLateNorHung) {
  struct LateTurn final : Turn {
    bool Take(const std::stop_token& stop) override {
      ++takes;
      std::this_thread::sleep_for(Seconds(1.5));
      return !stop.stop_requested();
    }
    bool Expired() override { return false; }
    void Release() override {}
    int takes = 0;
  } turn;
  const auto fault = std::make_shared<engine::Fault>();
  engine::WatchedDevice device(engine::OpenDevices({"cpu"}, {})->front(), Seconds(0.5), fault);
  device.StartWatchdog();
  const Problem problem = MakeProblem(DType::kF32, 4, {});
  EXPECT_OK(RunAndWait(device, AttentionOp{&problem}, {.turn = &turn}).status());
  EXPECT_EQ(turn.takes, 1);
  EXPECT_FALSE(fault->declared());
}

// The server in a process of its own, with the device of tests/faulty.
class FaultyServer : public testing::Test {
 protected:
  void SetUp() override {
    const std::filesystem::path binary = "../tests/attnd_faulty";
    if (!exists(std::filesystem::canonical("/proc/self/exe").parent_path() / "../tests")) {
      GTEST_SKIP() << "only a build tree has the faulty server";
    }
    server_ = std::make_unique<ServerProcess>(
        std::vector<std::string>{"--cpu-threads", "1", "--hang-seconds", "1"},
        std::vector<std::string>(), binary);
    caller_ = std::make_unique<Caller>(server_->address());
    ASSERT_TRUE(caller_->IsServing());
  }

  std::future<StepResult> Provoke(float scale) {
    v1::StepRequest step = NewStep(*caller_, 1);
    step.mutable_options()->set_scale(scale);
    return caller_->StepLater(step);
  }

  // It has a second left, and a test that is held up for longer finds nothing listening.
  void ExpectUnhealthyAndThenGone(const char* cause) {
    ASSERT_TRUE(Eventually([&] { return server_->Get("/healthz").code != 200; }));
    EXPECT_THAT(server_->Get("/healthz").code, testing::AnyOf(503, 0));
    EXPECT_THAT(server_->Get("/readyz").code, testing::AnyOf(503, 0));
    EXPECT_FALSE(caller_->IsServing());
    EXPECT_EQ(server_->Wait(), 1);
    EXPECT_THAT(server_->err(), HasSubstr(cause));
  }

  std::unique_ptr<ServerProcess> server_;
  std::unique_ptr<Caller> caller_;
};

TEST_F(FaultyServer, ExitsAfterAStickyError) {
  EXPECT_THAT(Provoke(kScaleThatBreaks).get().status(), Fails(Code::kInternal, "has failed"));
  EXPECT_NE(server_->Get("/healthz").code, 200);
  ExpectUnhealthyAndThenGone("has failed: the test broke it");
}

TEST_F(FaultyServer, ExitsAfterAHang) {
  auto hung = Provoke(kScaleThatHangs);
  ExpectUnhealthyAndThenGone("has hung");
  EXPECT_EQ(hung.get().status().code(), Code::kUnavailable);
}

TEST_F(FaultyServer, CountsNoTimeWhileItIsSuspended) {
  auto suspended = Provoke(kScaleThatSuspends);
  std::this_thread::sleep_for(Seconds(2.5));
  while (suspended.wait_for(Seconds(0.01)) != std::future_status::ready) server_->Signal(SIGCONT);
  EXPECT_THAT(MeansOf(suspended.get()), ElementsAre(1));
  EXPECT_EQ(server_->Get("/healthz").code, 200);
}

TEST_F(FaultyServer, WrongResultsFailTheLoadGenerator) {
  Process load("attnctl",
               {"--server", server_->address(), "bench", "serve", "--clients", "1", "--seq", "9",
                "--heads", std::to_string(kHeadsThatGiveZeros), "--seconds", "100"});
  EXPECT_EQ(load.Wait(), 1);
  EXPECT_THAT(load.out(), HasSubstr("1 results, 1 wrong"));
  EXPECT_THAT(load.err(), HasSubstr("the result is wrong"));
}

TEST(LoadGenerator, KeepsToThePoolsServerAndSendsItsToken) {
  const TempDir files;
  const std::string token = "0123456789-secret-token";
  const std::vector<std::string> flags = {"--device", "cpu", "--token-file",
                                          files.Write("tokens", "alice " + token)};
  const ServerProcess one(flags);
  const ServerProcess other(flags);
  Process load("attnctl",
               {"--server", absl::StrCat("ipv4:", one.address(), ",", other.address()), "bench",
                "serve", "--clients", "4", "--seq", "9", "--seconds", "2", "--rate", "50"},
               {"ATTND_CLIENT_TOKEN=" + token});
  EXPECT_EQ(load.Wait(), 0) << load.err();
  EXPECT_THAT(load.out(), HasSubstr("errors      none"));
}

// These take all of the GPU's memory for a moment, and make a kernel read an unmapped address.
class CudaFaults : public testing::Test {
 protected:
  void SetUp() override {
    const char* devices = std::getenv("ATTND_TEST_DEVICES");
    if (devices == nullptr || !std::string_view(devices).starts_with("cuda:")) {
      GTEST_SKIP() << "ATTND_TEST_DEVICES does not start with a CUDA device";
    }
  }
};

TEST_F(CudaFaults, OutOfMemoryRefusesThatCallAlone) {
  constexpr int64_t kKeys = 1 << 18;  // 128 MiB each of K and V.
  v1::AttendRequest large;
  *large.mutable_q() = client::FromFloats(v1::DATA_TYPE_F32, {1, 1, 128}, std::vector<float>(128));
  *large.mutable_k() = *large.mutable_v() =
      client::FromFloats(v1::DATA_TYPE_F32, {kKeys, 1, 128}, std::vector<float>(kKeys * 128, 1));
  Rig rig;
  const v1::StepRequest small = NewStep(rig, 1);

  Device& device = *rig.engine->workers().front()->runtime();
  auto spare = device.Allocate(int64_t{96} << 20).value();
  std::vector<std::unique_ptr<Buffer>> ballast;
  for (int64_t bytes = int64_t{64} << 30; bytes >= 2 << 20;) {
    auto buffer = device.Allocate(bytes);
    if (buffer.ok()) {
      ballast.push_back(*std::move(buffer));
    } else {
      ASSERT_EQ(buffer.status().code(), Code::kResourceExhausted);
      bytes /= 2;
    }
  }
  spare.reset();
  EXPECT_THAT(rig.Call<v1::AttendResponse>("Attend", large).status(),
              Fails(Code::kResourceExhausted, "out of memory"));
  EXPECT_THAT(MeansOf(rig.Step(small)), ElementsAre(1));
  ballast.clear();
  EXPECT_THAT(client::ToFloats(rig.Call<v1::AttendResponse>("Attend", large).value().out()),
              testing::Each(testing::FloatNear(1, 1e-5)));
  EXPECT_OK(rig.engine->fault().cause());
}

// The culprit is a second handle on the GPU, so the server learns of it from the driver alone.
void PoisonTheContext() {
  Rig rig;
  const v1::StepRequest step = NewStep(rig, 1);
  EXPECT_THAT(MeansOf(rig.Step(NewStep(rig, 2))), ElementsAre(2));
  const auto culprit = engine::OpenDevices({rig.engine->workers().front()->device().name}, {});
  Device& device = *culprit.value().front().runtime;
  std::array<char, 256> host{};
  void* const unmapped = reinterpret_cast<void*>(host.size());  // NOLINT(performance-no-int-to-ptr)
  EXPECT_FALSE(device.Gather(host.data(), {&unmapped, 1}, host.size()).ok());
  EXPECT_FALSE(device.Health().ok());
  EXPECT_TRUE(Eventually([&] { return rig.engine->fault().declared(); }));
  const absl::Status refusal = rig.Step(step).status();
  EXPECT_EQ(refusal.code(), Code::kUnavailable);
  std::cerr << refusal << "\n";
  std::_Exit(testing::Test::HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);
}

TEST_F(CudaFaults, AnIllegalAddressIsAFault) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(PoisonTheContext(), testing::ExitedWithCode(0),
              "has failed: .*illegal memory access");
}

}  // namespace
}  // namespace attnd::test
