// The policy that shares a device, on a simulated one.
#include "server/scheduler/fairness/call_order.h"

#include <algorithm>
#include <array>
#include <list>
#include <map>

#include <gmock/gmock.h>

namespace attnd::scheduler {
namespace {

using Seconds = FairShare::Seconds;
using State = LongCall::State;

constexpr Seconds kQuantum = FairShare::kQuantum;
constexpr IdentityKey kAlice = "alice";
constexpr IdentityKey kBob = "bob";
constexpr IdentityKey kCarol = "carol";

// A device whose calls take exactly their estimates.
class Simulation {
 public:
  explicit Simulation(int concurrent_calls = 1) : order_(concurrent_calls) {}

  const LongCall& Add(IdentityKey identity, double seconds) {
    order_.Add(calls_.emplace_back(LongCall{identity, Seconds(seconds)}));
    return calls_.back();
  }
  // From now on the identity always has a short call waiting.
  void Flood(IdentityKey identity) { flooder_ = identity; }

  void RunFor(double seconds) {
    for (const double end = now_ + seconds; now_ < end;) Step();
  }
  // Returns how long that took.
  double RunUntilEndOf(const LongCall& call) {
    const double start = now_;
    while (!ended(call)) Step();
    return now_ - start;
  }

  static bool ended(const LongCall& call) { return call.served >= call.estimate; }
  double used(IdentityKey identity) { return used_[identity]; }
  int64_t started() const {
    return std::ranges::count(order_.calls(), State::kReady, &LongCall::state);
  }

 private:
  void Step() {
    while (LongCall* call = order_.NextToStart()) call->state = State::kReady;
    LongCall* const call = order_.NextToRun();
    ASSERT_NE(call, nullptr);
    order_.Serve(call->identity);
    const Seconds short_call(1e-3);
    // A flood of the running call's own identity is the device's to limit.
    while (flooder_ != nullptr && flooder_ != call->identity && order_.MayPass(flooder_, call)) {
      order_.Serve(flooder_);
      order_.Charge(flooder_, short_call, call);
      Spend(flooder_, short_call);
    }
    const Seconds time = std::min(kQuantum, call->estimate - call->served + Seconds(1e-9));
    order_.Charge(*call, time);
    Spend(call->identity, time);
    if (ended(*call)) order_.Remove(*call);
  }

  void Spend(IdentityKey identity, Seconds time) {
    used_[identity] += time.count();
    now_ += time.count();
  }

  CallOrder order_;
  std::list<LongCall> calls_;
  IdentityKey flooder_ = nullptr;
  std::map<IdentityKey, double> used_;
  double now_ = 0;
};

// The most by which two identities with work may differ.
constexpr double kSlack = 3 * kQuantum.count();

TEST(CallOrder, EachCallPassesTheLongerOnesBeforeIt) {
  for (const int concurrent_calls : {1, 3}) {
    Simulation device(concurrent_calls);
    for (int i = 0; i < 50; ++i) device.Add(kAlice, 23);
    device.RunFor(1);
    const LongCall& medium = device.Add(kAlice, 2);
    device.RunFor(0.5);
    EXPECT_LE(device.RunUntilEndOf(device.Add(kAlice, 0.046)), 0.046 + kSlack);
    EXPECT_LE(device.RunUntilEndOf(medium), 1.5 * 9 / 8 + 2 * kSlack);
  }
}

TEST(CallOrder, CallsOfOneSizeEndInOrderAndStartOnlyToKeepTheDeviceBusy) {
  Simulation device(3);
  std::vector<const LongCall*> calls;
  for (const double seconds : {1.5, 1.0, 1.9, 1.0, 1.2})
    calls.push_back(&device.Add(kAlice, seconds));
  for (const LongCall* call : calls) {
    EXPECT_NEAR(device.RunUntilEndOf(*call), call->estimate.count(), 1e-6);
    EXPECT_LE(device.started(), 2);
  }
}

TEST(CallOrder, TheOldestCallGetsANinthHoweverManyPassIt) {
  Simulation device;
  const LongCall& oldest = device.Add(kAlice, 2);
  for (int i = 0; i < 400; ++i) device.Add(kAlice, 0.1);
  EXPECT_NEAR(device.RunUntilEndOf(oldest), 18, 9 * kSlack);
}

TEST(CallOrder, IdentitiesGetEqualTimeHoweverManyCallsTheyQueue) {
  Simulation device;
  for (int i = 0; i < 300; ++i) device.Add(kAlice, i % 2 == 0 ? 0.007 : 3);
  device.Add(kBob, 1000);
  device.Flood(kCarol);
  for (int second = 0; second < 30; ++second) {
    device.RunFor(1);
    EXPECT_NEAR(device.used(kAlice), device.used(kBob), kSlack);
    EXPECT_NEAR(device.used(kCarol), device.used(kBob), kSlack);
  }
}

TEST(CallOrder, AnIdleIdentityBanksNoCredit) {
  Simulation device;
  device.RunUntilEndOf(device.Add(kBob, 1));
  device.Add(kAlice, 1000);
  device.RunFor(100);
  const double before = device.used(kAlice);
  device.RunUntilEndOf(device.Add(kBob, 5));
  EXPECT_NEAR(device.used(kAlice) - before, 5, 2 * kQuantum.count() + 1e-6);
}

TEST(CallOrder, AnIdentitysShortCallsDoNotStarveItsLongOne) {
  Simulation device;
  device.Add(kBob, 1000);
  device.Flood(kAlice);
  EXPECT_LE(device.RunUntilEndOf(device.Add(kAlice, 1)), 2 * 9 + 18 * kSlack);
  EXPECT_NEAR(device.used(kAlice), device.used(kBob), kSlack);
}

TEST(CallOrder, ManyIdentitiesLeaveRoomForAShortCall) {
  Simulation device;
  const std::array<char, 100> identities{};
  for (const char& identity : identities) device.Add(&identity, 23);
  device.RunFor(1);
  EXPECT_LT(device.started(), CallOrder::kMostStarted);
  EXPECT_LE(device.RunUntilEndOf(device.Add(kBob, 0.046)), 0.046 + 9 * kSlack);
}

}  // namespace
}  // namespace attnd::scheduler
