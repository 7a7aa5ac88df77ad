// How the host's memory is divided, and how identities share the queue.
#include <list>

#include <gmock/gmock.h>

#include "server/base/errors.h"
#include "server/engine/devices/memory_plan.h"
#include "server/engine/queue/admission.h"

namespace attnd::engine {
namespace {

constexpr int64_t kMebibyte = 1 << 20;

HostMemory HostOf(int64_t limit) {
  return {.limit = limit, .resident = 30 * kMebibyte, .scratch = ScratchFor(limit), .devices = 1};
}

TEST(MemoryPlan, TheDefaultsFitAnyHost) {
  for (int64_t limit = 160 * kMebibyte; limit < int64_t{4} << 40; limit += limit / 7) {
    const MemoryPlan plan = PlanMemory(HostOf(limit), {});
    EXPECT_LE(plan.total_bytes, limit);
    EXPECT_LE(2 * plan.message_bytes, plan.queue_bytes);
    if (limit >= 1024 * kMebibyte) {
      EXPECT_GE(plan.state_bytes, limit / 2);
    }
  }
}

TEST(MemoryPlan, WhatIsNotSetMakesRoomForWhatIs) {
  constexpr int64_t kLimit = 1024 * kMebibyte;
  for (const MemoryOptions& options :
       {MemoryOptions{.pool_bytes = 750 * kMebibyte}, MemoryOptions{.queue_bytes = 512 * kMebibyte},
        MemoryOptions{.message_bytes = 200 * kMebibyte}}) {
    const MemoryPlan plan = PlanMemory(HostOf(kLimit), options);
    EXPECT_LE(plan.total_bytes, kLimit);
    EXPECT_GE(plan.state_bytes, options.pool_bytes);
    EXPECT_GE(plan.queue_bytes, options.queue_bytes);
    EXPECT_GE(plan.message_bytes, options.message_bytes);
  }
}

TEST(Admission, ALargeCallThatWaitsHoldsUpOnlyOtherLargeOnes) {
  prometheus::Gauge gauge;
  Admission admission(64 * kMebibyte, gauge);
  const store::Identity ann("ann");
  const store::Identity bob("bob");
  const store::Identity cy("cy");
  std::optional<Admission::Reservation> running(std::in_place, admission, bob);
  ASSERT_TRUE(running->Open(20 * kMebibyte).ok());
  bool admitted = false;
  Admission::Reservation large(admission, ann);
  EXPECT_FALSE(large.Open(24 * kMebibyte, 24 * kMebibyte, [&] { admitted = true; }).ok());
  for (const store::Identity* caller : {&ann, &cy}) {
    EXPECT_FALSE(Admission::Reservation(admission, *caller).Open(16 * kMebibyte, 0, [] {}).ok());
    EXPECT_TRUE(Admission::Reservation(admission, *caller).Open(kMebibyte, 0, [] {}).ok());
  }
  Admission::Reservation beside(admission, cy);
  ASSERT_TRUE(beside.Open(7 * kMebibyte).ok());
  EXPECT_FALSE(admitted);
  running.reset();
  EXPECT_TRUE(admitted);
}

// Each identity always has calls waiting, and the oldest admitted call ends first.
TEST(Admission, IdentitiesGetEqualTurnsHoweverManyCallsTheySend) {
  prometheus::Gauge gauge;
  Admission admission(16 * kMebibyte, gauge);
  const std::array<store::Identity, 2> identities = {store::Identity("many"),
                                                     store::Identity("few")};
  struct Call {
    std::unique_ptr<Admission::Reservation> reservation;
    size_t identity;
  };
  std::list<Call> calls;
  std::list<std::list<Call>::iterator> admitted;
  const auto send = [&](size_t identity) {
    const auto call = calls.insert(
        calls.end(),
        {std::make_unique<Admission::Reservation>(admission, identities[identity]), identity});
    const auto admit = [&admitted, call] { admitted.push_back(call); };
    const absl::Status opened = call->reservation->Open(kMebibyte, 0, admit);
    if (opened.ok()) return admit();
    EXPECT_TRUE(opened.GetPayload(kBusy).has_value());
  };
  for (int i = 0; i < 200; ++i) send(0);
  for (int i = 0; i < 10; ++i) send(1);
  std::array<int, 2> served{};
  for (int turn = 0; turn < 1000; ++turn) {
    const auto call = admitted.front();
    admitted.pop_front();
    const size_t identity = call->identity;
    ++served[identity];
    calls.erase(call);
    send(identity);
    ASSERT_LE(admission.held_bytes(), 16 * kMebibyte);
  }
  EXPECT_NEAR(served[0], served[1], 100);
  calls.clear();
  EXPECT_EQ(admission.held_bytes(), 0);
}

}  // namespace
}  // namespace attnd::engine
