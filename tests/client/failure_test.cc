// Broken connections, late calls, and servers that stall, die or restart.
#include <csignal>
#include <future>

#include <gmock/gmock.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>

#include "absl/time/clock.h"
#include "attnd/region.h"
#include "tests/client/fixture.h"
#include "tests/client/proxy.h"

namespace attnd::test {
namespace {

using client::IsCacheLost;
using testing::ElementsAre;
using testing::HasSubstr;

const client::CallOptions kPatient = {.reconnect_for = absl::Minutes(1)};
const client::CallOptions kHurried = {.timeout = absl::Milliseconds(50)};

class Failures : public testing::Test {
 protected:
  // The call reaches the server, whose answer is lost with the connection.
  auto LoseAnswer(const auto& call, const std::function<bool()>& landed) {
    proxy_.DropAnswers();
    auto result = std::async(std::launch::async, call);
    EXPECT_TRUE(Eventually(landed));
    proxy_.Cut();
    return result.get();
  }

  // The connection breaks, and the step stays on its way until DeliverLate.
  void Strand(client::StepStream& stream, v1::StepRequest step) {
    // Long enough to tell from pings and renewals.
    constexpr int kHeads = 1000;
    *step.mutable_q() =
        client::FromFloats(v1::DATA_TYPE_F32, {1, kHeads, 1}, std::vector<float>(kHeads));
    if (step.regions().has_out()) step.mutable_regions()->mutable_out()->set_size(4 * kHeads);
    proxy_.HoldRequests();
    auto result = std::async(std::launch::async, [&] { return stream.Step(step, kOnce); });
    EXPECT_TRUE(Eventually([&] { return proxy_.held_bytes() > 4 * kHeads; }));
    proxy_.Cut();
    EXPECT_TRUE(absl::IsUnavailable(result.get().status()));
  }

  // Returns once the server has refused it.
  void DeliverLate() {
    proxy_.DeliverHeld();
    EXPECT_TRUE(Eventually(
        [&] { return direct_.server.Get("/metrics").body.find("ABORTED") != std::string::npos; }));
  }

  Service direct_;
  Proxy proxy_{direct_.server.address()};
  const client::Client client_{proxy_.address()};
  const Lease lease_ = ValueOf(Lease::Open(client_));
};

TEST_F(Failures, AStepWhoseAnswerIsLostLandsOnce) {
  const Pool pool = ValueOf(Pool::Create(direct_.lease, TinySpec(v1::PAGE_OWNER_SERVER, 4, 8, 4)));
  const client::Sequence sequence = OneSequence(direct_.lease, pool);
  v1::StepRequest step = MeanStep(pool, sequence, 0, {1, 3});
  const auto landed = [&] { return LengthsOf(sequence)[step.layer()] == 2; };
  EXPECT_EQ(OnlyValue(LoseAnswer([&] { return client_.Step(step, kPatient); }, landed)), 2);

  client::StepStream stream(client_);
  step.set_layer(1);
  EXPECT_EQ(OnlyValue(stream.Step(step)), 2);
  step.clear_batch();
  step.set_layer(2);
  EXPECT_EQ(OnlyValue(LoseAnswer([&] { return stream.Step(step, kPatient); }, landed)), 2);
  proxy_.Cut();
  step.set_layer(3);
  EXPECT_EQ(OnlyValue(stream.Step(step, kPatient)), 2);
  EXPECT_THAT(LengthsOf(sequence), ElementsAre(2, 2, 2, 2));
}

TEST_F(Failures, ACreationWhoseAnswerIsLostHappensOnce) {
  const Pool pool = ValueOf(Pool::Create(direct_.lease, TinySpec(v1::PAGE_OWNER_SERVER)));
  const auto count = [&] { return ValueOf(pool.Inspect()).sequences(); };
  const auto made = LoseAnswer([&] { return client::Sequence::Create(lease_, pool, 3, kPatient); },
                               [&] { return count() == 3; });
  ASSERT_OK(made.status());
  EXPECT_EQ(count(), 3);
}

TEST_F(Failures, AnUploadWhoseAnswerIsLostHappensOnce) {
  const auto upload = [&] { return Weight::Upload(lease_, Normal({8, 4}), {}, "", kPatient); };
  const auto weight = LoseAnswer(upload, [&] { return direct_.WeightBytes() > 0; });
  ASSERT_OK(weight.status());
  EXPECT_EQ(direct_.WeightBytes(), weight->bytes());
}

TEST_F(Failures, ALateWriteCannotOverwriteANewerOne) {
  const Pool pool = ValueOf(Pool::Create(lease_, TinySpec(v1::PAGE_OWNER_CALLER, 1)));
  const std::vector<int64_t> page = {0};
  client::StepStream stream(client_);
  Strand(stream, SlotStep(pool, 1));
  ASSERT_OK(pool.WritePages(0, page, Column({2}), Column({2}), kPatient));
  DeliverLate();
  EXPECT_THAT(client::ToFloats(ValueOf(pool.ReadPages(0, page)).v()), ElementsAre(2));
}

TEST_F(Failures, NorCanItIfAnotherClientOfTheProcessWritesNext) {
  const Pool pool = ValueOf(Pool::Create(direct_.lease, TinySpec(v1::PAGE_OWNER_CALLER, 1)));
  const std::vector<int64_t> page = {0};
  client::StepStream stream(client_);
  Strand(stream, SlotStep(pool, 1));
  ASSERT_OK(pool.WritePages(0, page, Column({2}), Column({2})));
  const auto calls = [&] {
    return MetricValue(direct_.server.Get("/metrics").body,
                       R"(attnd_calls_total{method="StepStream"})");
  };
  const double before = calls();
  proxy_.DeliverHeld();
  EXPECT_TRUE(Eventually([&] { return calls() > before; }));
  EXPECT_THAT(client::ToFloats(ValueOf(pool.ReadPages(0, page)).v()), ElementsAre(2));
}

TEST_F(Failures, ACallThatIsTurnedAwayIsSentAgain) {
  const Pool pool = ValueOf(Pool::Create(direct_.lease, TinySpec(v1::PAGE_OWNER_SERVER, 1000, 50)));
  const auto reset = [](char code) { return Http2Frame(3, 0, 1, {0, 0, 0, code}); };
  const auto header = [](const std::string& name, const std::string& value) {
    return std::string{0, static_cast<char>(name.size())} + name + static_cast<char>(value.size()) +
           value;
  };
  const std::string busy = header(":status", "200") + header("content-type", "application/grpc") +
                           header("grpc-status", "8") + header("attnd-busy", "1");
  for (const std::string& frames :
       {reset(7), reset(8), reset(11), Http2Frame(7, 0, 0, std::string(8, 0)),
        Http2Frame(1, 5, 1, busy) + reset(0)}) {
    for (const bool streamed : {false, true}) {
      const client::Sequence sequence = OneSequence(direct_.lease, pool);
      // It is larger than the window, and its number keeps the client from asking for limits.
      v1::StepRequest step = MeanStep(pool, sequence, 0, std::vector<float>(40'000, 2));
      step.mutable_order()->set_number(client::NextWriteNumber());
      const client::Client fresh(proxy_.address());
      proxy_.AnswerNext(frames);
      const auto response =
          streamed ? client::StepStream(fresh).Step(step, kPatient) : fresh.Step(step, kPatient);
      ASSERT_OK(response.status());
      EXPECT_FLOAT_EQ(OnlyValue(response), 2);
    }
  }
}

TEST_F(Failures, AProxysAnswerIsAnErrorAtOnce) {
  const client::CallOptions forever = {.reconnect_for = absl::InfiniteDuration()};
  for (const auto& [http, code] : {std::pair{"502", absl::StatusCode::kUnavailable},
                                   {"413", absl::StatusCode::kResourceExhausted},
                                   {"200", absl::StatusCode::kUnknown}}) {
    // The body never ends, and a second attempt would reach the server.
    proxy_.AnswerNext(Http2Frame(1, 4, 1, std::string{8, 3} + http) +
                      Http2Frame(0, 0, 1, "<html>"));
    const absl::Status status = client::Client(proxy_.address()).GetStatus(forever).status();
    EXPECT_EQ(status.code(), code) << status;
    EXPECT_THAT(status.message(), HasSubstr(std::string("HTTP status ") + http));
  }
}

TEST(GracefulRestart, LosesTheCacheOfAnIdleStream) {
  ServerProcess old({"--device", "cpu", "--shutdown-grace-seconds", "0.1"});
  const ServerProcess successor;
  Proxy proxy(old.address());
  const client::Client client(proxy.address());
  const Lease lease = ValueOf(Lease::Open(client));
  const Pool pool = ValueOf(Pool::Create(lease, TinySpec(v1::PAGE_OWNER_CALLER)));
  client::StepStream stream(client);
  ASSERT_OK(stream.Step(SlotStep(pool, 1)).status());
  old.Signal(SIGTERM);
  old.Wait();
  proxy.Retarget(successor.address());
  const absl::Status lost = stream.Step(SlotStep(pool, 1), kPatient).status();
  EXPECT_TRUE(IsCacheLost(lost)) << lost;
}

TEST_F(Failures, ALateCallCannotTouchASettledRegion) {
  const Pool pool = ValueOf(Pool::Create(lease_, TinySpec(v1::PAGE_OWNER_CALLER)));
  const auto region = ValueOf(client::HostRegion::Create(lease_, 4096));
  v1::StepRequest step = SlotStep(pool, 1);
  *step.mutable_regions()->mutable_out() = region.Slice(0, 4);
  client::StepStream stream(client_);
  Strand(stream, step);
  EXPECT_TRUE(region.busy());
  const std::span<char> bytes = ValueOf(region.Bytes(kPatient));
  EXPECT_FALSE(region.busy());
  DeliverLate();
  EXPECT_THAT(bytes, testing::Each(0));
}

TEST_F(Failures, AMissedDeadlineFencesBeforeTheNextCall) {
  const Pool pool = ValueOf(Pool::Create(lease_, TinySpec(v1::PAGE_OWNER_CALLER)));
  const auto region = ValueOf(client::HostRegion::Create(lease_, 64));
  v1::StepRequest step = SlotStep(pool, 5);
  *step.mutable_regions()->mutable_out() = region.Slice(0, 4);
  // The zeros of a new region, so the batch has a slice to keep current too.
  *step.mutable_batch()->mutable_tables(0)->mutable_slots() =
      region.TensorAt(16, v1::DATA_TYPE_I64, {1});
  client::StepStream stream(client_);
  ASSERT_OK(stream.Step(step).status());
  step.clear_batch();
  proxy_.HoldRequests();
  EXPECT_TRUE(absl::IsDeadlineExceeded(stream.Step(step, kHurried).status()));
  EXPECT_TRUE(region.busy());
  EXPECT_TRUE(absl::IsDeadlineExceeded(region.Settle(kHurried)));
  proxy_.DeliverHeld();

  *step.mutable_v() = Column({6});
  ASSERT_OK(stream.Step(step).status());
  EXPECT_FALSE(region.busy());
  EXPECT_EQ(region.Slice(0, 4).generation(), 1);
  EXPECT_EQ(std::string(ValueOf(region.Bytes()).data(), 4), Column({6}).data());
  ASSERT_OK(region.Fence());
  EXPECT_OK(stream.Step(step).status());
}

TEST_F(Failures, AWaitingStepCanBeStopped) {
  const Pool pool = ValueOf(Pool::Create(lease_, TinySpec(v1::PAGE_OWNER_CALLER)));
  v1::StepRequest step = SlotStep(pool, 1);
  step.clear_k();
  step.clear_v();
  bool interrupt = false;
  client::StepStream stream(client_, {.interrupted = [&] { return interrupt; }});
  ASSERT_OK(stream.Step(step).status());
  proxy_.HoldRequests();
  std::stop_source source;
  auto result = std::async(std::launch::async,
                           [&] { return stream.Step(step, {.stop = source.get_token()}); });
  EXPECT_TRUE(Eventually([&] { return proxy_.held_bytes() > 0; }));
  source.request_stop();
  EXPECT_TRUE(absl::IsCancelled(result.get().status()));
  EXPECT_TRUE(absl::IsCancelled(stream.Step(step, {.stop = source.get_token()}).status()));
  interrupt = true;
  EXPECT_TRUE(absl::IsCancelled(stream.Step(step).status()));
  interrupt = false;
  proxy_.DeliverHeld();
  EXPECT_EQ(OnlyValue(stream.Step(step)), 0);
}

TEST_F(Failures, ALeaseLivesByItsRenewalsAndNoticesItsLoss) {
  const Lease lease = ValueOf(Lease::Open(client_, absl::Seconds(2)));
  const Pool pool = ValueOf(Pool::Create(lease, TinySpec(v1::PAGE_OWNER_SERVER)));
  absl::SleepFor(absl::Seconds(3));
  EXPECT_GT(direct_.PoolBytes(), 0);
  EXPECT_OK(lease.status());
  proxy_.HoldRequests();
  EXPECT_TRUE(Eventually([&] { return direct_.PoolBytes() == 0; }));
  proxy_.Cut();
  EXPECT_TRUE(Eventually([&] { return IsCacheLost(lease.status()); }));
  EXPECT_TRUE(IsCacheLost(pool.Inspect(kPatient).status()));
}

TEST_F(Failures, WhatADestructorCouldNotFreeIsFreedLater) {
  const Pool pool = ValueOf(Pool::Create(direct_.lease, TinySpec(v1::PAGE_OWNER_SERVER)));
  // A wait for each of them would outlast the lease and the test.
  auto sequences = ValueOf(client::Sequence::Create(lease_, pool, 1000));
  proxy_.HoldRequests();
  sequences.clear();
  proxy_.Cut();
  EXPECT_TRUE(Eventually([&] { return ValueOf(pool.Inspect()).sequences() == 0; }));
  EXPECT_OK(lease_.status());
}

TEST_F(Failures, ADeadServerIsUnavailableAndARestartLosesTheCache) {
  const Pool pool = ValueOf(Pool::Create(lease_, TinySpec(v1::PAGE_OWNER_CALLER)));
  client::StepStream stream(client_);
  ASSERT_OK(stream.Step(SlotStep(pool, 1)).status());
  direct_.server.Signal(SIGKILL);
  direct_.server.Wait();
  // Waiting for a full queue has its own limit, which must not apply.
  const absl::Status dead =
      stream.Step(SlotStep(pool, 1), {.retry_for = absl::InfiniteDuration()}).status();
  EXPECT_TRUE(absl::IsUnavailable(dead));
  EXPECT_THAT(dead.message(), HasSubstr("attnd at " + proxy_.address() + " is unavailable"));

  const ServerProcess restarted;
  proxy_.Retarget(restarted.address());
  EXPECT_TRUE(IsCacheLost(stream.Step(SlotStep(pool, 1), kPatient).status()));
  EXPECT_TRUE(IsCacheLost(pool.Inspect().status()));
}

TEST(FrozenServer, HoldsUpNeitherStepsNorDestructors) {
  Service service;
  {
    const Lease lease = ValueOf(Lease::Open(service.client));
    const Sample sample(MakeProblem(DType::kF32, 128, {{1, 4096}}, 8, 8), 0);
    Prefill prefill(lease, sample, v1::PAGE_OWNER_SERVER, 16, 2);
    client::StepStream idle(service.client);
    ASSERT_OK(idle.Step(prefill.step).status());
    service.server.Signal(SIGSTOP);
    prefill.step.set_layer(1);
    EXPECT_TRUE(absl::IsDeadlineExceeded(
        client::StepStream(service.client).Step(prefill.step, kHurried).status()));
  }
  service.server.Signal(SIGCONT);
}

TEST(SilentServer, GivesNoEmptySuccess) {
  struct Silent : grpc::CallbackGenericService {
    struct Reactor : grpc::ServerGenericBidiReactor {
      Reactor() { Finish(grpc::Status::OK); }
      void OnDone() override { delete this; }
    };
    Reactor* CreateReactor(grpc::GenericCallbackServerContext* /*context*/) override {
      return new Reactor;
    }
  } silent;
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterCallbackGenericService(&silent)
                          .BuildAndStart();
  const client::Client client("127.0.0.1:" + std::to_string(port));
  EXPECT_TRUE(absl::IsUnavailable(client.GetStatus(kOnce).status()));
}

}  // namespace
}  // namespace attnd::test
