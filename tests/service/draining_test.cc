// What a server does between SIGTERM and its exit.
#include <csignal>

#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

using testing::ElementsAre;

constexpr const char* kWindow = "layers: 0 page_size: 4 pages: 32 window_left: 0";

MATCHER(IsRefusedForDraining, "") {
  return absl::IsUnavailable(arg) && arg.GetPayload("attnd-draining").has_value();
}

// A test that waited for this grace period would fail.
std::vector<std::string> Patient() {
  return {"--device", "cpu", "--cpu-threads", "1", "--shutdown-grace-seconds", "3600"};
}

std::string SmallAttend() {
  auto request = FromText<v1::AttendRequest>("sequences { queries: 1 keys: 1 }");
  *request.mutable_q() = *request.mutable_k() = *request.mutable_v() = RampTensor({1});
  return request.SerializeAsString();
}

bool BeginsToDrain(ServerProcess& server, const Caller& caller) {
  server.Signal(SIGTERM);
  return Eventually([&] { return caller.GetStatus().draining(); });
}

TEST(Draining, SequencesGoOnUnderLoadUntilTheyAreReleased) {
  ServerProcess server(Patient());
  const Caller caller(server.address());
  const uint64_t lease = caller.OpenLease();
  const std::string new_pool =
      Substitute("lease: $0 spec { $1 }", lease, RampPool("SERVER", kWindow));
  const uint64_t pool = caller.Get<v1::Pool>("CreatePool", new_pool + "request_id: 1").pool();
  const std::string new_root = Substitute("lease: $0 pool: $1 count: 1 ", lease, pool);
  const uint64_t root =
      caller.Get<v1::SequenceHandles>("CreateSequences", new_root + "request_id: 2").sequences(0);
  const auto release = [&](uint64_t sequence) {
    return caller.Try("ReleaseSequences", Substitute("sequences: $0", sequence));
  };

  std::atomic<int> steps = 0;
  const auto generate = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const Caller connected(server.address());
      const uint64_t fork = connected.Fork(lease, root);
      StepStream stream = connected.OpenStream();
      for (int token = 0; token < 10; ++token, ++steps) {
        EXPECT_THAT(MeansOf(stream.Step(RampStep(pool, fork, token, {7}, token + 1))),
                    ElementsAre(7));
        EXPECT_OK(connected.Send("Attend", SmallAttend()).status());
      }
      EXPECT_OK(release(fork));
    }
  };
  std::vector<std::jthread> load(3);
  for (std::jthread& client : load) client = std::jthread(generate);
  ASSERT_TRUE(Eventually([&] { return steps > 30; }));
  EXPECT_FALSE(caller.GetStatus().draining());

  ASSERT_TRUE(BeginsToDrain(server, caller));
  EXPECT_EQ(server.Get("/readyz").code, 503);
  EXPECT_EQ(server.Get("/healthz").code, 200);
  EXPECT_FALSE(caller.Serving().value());
  EXPECT_THAT(caller.Try("OpenLease", ""), IsRefusedForDraining());
  EXPECT_THAT(caller.Try("CreatePool", new_pool), IsRefusedForDraining());
  EXPECT_THAT(caller.Try("CreateSequences", new_root), IsRefusedForDraining());
  // A retry makes nothing new.
  EXPECT_EQ(caller.Get<v1::Pool>("CreatePool", new_pool + "request_id: 1").pool(), pool);
  EXPECT_THAT(
      caller.Get<v1::SequenceHandles>("CreateSequences", new_root + "request_id: 2").sequences(),
      ElementsAre(root));
  EXPECT_OK(caller.Try("RenewLease", Substitute("lease: $0", lease)));
  const uint64_t weight = caller.Upload(lease, kScalar, "1234");
  EXPECT_OK(caller.Try("ReleaseWeights", Substitute("weights: $0", weight)));
  const int before = steps;
  ASSERT_TRUE(Eventually([&] { return steps > before + 100; }));
  load.clear();

  EXPECT_EQ(caller.InspectPool(pool).sequences(), 1);
  StepStream idle = caller.OpenStream();
  ASSERT_OK(idle.Step(RampStep(pool, root, 0, {7}, 1)).status());
  EXPECT_OK(release(root));
  EXPECT_THAT(idle.Receive().status(), IsRefusedForDraining());
  EXPECT_EQ(server.Wait(), 0);
}

TEST(Draining, OnlyStateThatCanStillBeUsedKeepsAServer) {
  const Rig rig({.projects = true});
  store::Store& store = rig.engine->store();
  const uint64_t pool = rig.CreatePool(rig.lease, RampPool("SERVER", kWindow));
  rig.BeginUpload(rig.lease, kScalar);
  const std::vector<std::function<void(uint64_t)>> makers = {
      [&](uint64_t lease) { rig.CreateSequence(lease, pool); },
      [&](uint64_t lease) { rig.CreatePool(lease, RampPool("CALLER", kWindow)); },
      [&](uint64_t lease) { rig.Upload(lease, kScalar, "1234"); }};
  for (const auto& make : makers) {
    const uint64_t lease = rig.OpenLease();
    EXPECT_FALSE(store.InUse());
    make(lease);
    EXPECT_TRUE(store.InUse());
    EXPECT_OK(rig.Try("CloseLease", Substitute("lease: $0", lease)));
  }
  // The lease of a client that has died runs out.
  rig.CreateSequence(rig.OpenLease(1), pool);
  EXPECT_TRUE(rig.server->Drain(Seconds(3600)));
}

TEST(Draining, WhenTheGraceEndsAcceptedCallsFinishAndOthersAreRefused) {
  Rig rig({.all_long = true});
  const uint64_t pool = rig.CreatePool(rig.lease, RampPool("SERVER", kWindow));
  auto accepted = rig.HeldStep(RampStep(pool, rig.CreateSequence(rig.lease, pool), 0, {7}, 1));
  auto drained = std::async(std::launch::async, [&] { return rig.server->Drain(Seconds(2)); });
  absl::Status last;
  EXPECT_TRUE(Eventually(
      [&] { return !(last = rig.Try("InspectPool", Substitute("pool: $0", pool))).ok(); }));
  rig.Resume();
  EXPECT_THAT(last, IsRefusedForDraining());
  EXPECT_THAT(MeansOf(accepted.get()), ElementsAre(7));
  EXPECT_TRUE(drained.get());
}

TEST(Draining, StatelessCallsDoNotKeepAServerAndEndInACodeThatIsRetried) {
  ServerProcess server(Patient());
  std::atomic<int> calls = 0;
  const auto call_until_gone = [&] {
    const Caller caller(server.address());
    while (caller.Serving().ok()) {
      const absl::Status status = caller.Send("Attend", SmallAttend()).status();
      EXPECT_THAT(status.code(), testing::AnyOf(Code::kOk, Code::kUnavailable)) << status;
      ++calls;
    }
  };
  const std::jthread one(call_until_gone);
  const std::jthread other(call_until_gone);
  EXPECT_TRUE(Eventually([&] { return calls > 50; }));
  server.Signal(SIGTERM);
  EXPECT_EQ(server.Wait(), 0);
}

}  // namespace
}  // namespace attnd::test
