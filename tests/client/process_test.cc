// Forked processes, and a core that another thread wants.
#include <array>
#include <cstdio>
#include <memory>
#include <thread>

#include <gmock/gmock.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "attnd/region.h"
#include "attnd/sharded_pool.h"
#include "tests/client/fixture.h"

namespace attnd::test {
namespace {

using testing::HasSubstr;

// All kinds of state, made through one client.
struct ClientState {
  explicit ClientState(const std::string& address) : client(address) {}

  float Step(int64_t position, float value) {
    return OnlyValue(stream.Step(MeanStep(pool, sequence, position, {value})));
  }

  client::Client client;
  Lease lease = ValueOf(Lease::Open(client));
  Pool pool = ValueOf(Pool::Create(lease, TinySpec(v1::PAGE_OWNER_SERVER)));
  client::Sequence sequence = OneSequence(lease, pool);
  client::HostRegion region = ValueOf(client::HostRegion::Create(lease, 64));
  client::StepStream stream{client};
  client::ShardedPool sharded = ValueOf(
      client::ShardedPool::ByKeys(std::array{client, client}, TinySpec(v1::PAGE_OWNER_SERVER), 1));
};

void RunChild(std::unique_ptr<ClientState>& inherited, std::span<char> bytes, float value) {
  const std::string address = inherited->client.address();
  bytes[0] = 1;
  const v1::StepRequest step = MeanStep(inherited->pool, inherited->sequence, 1, {value});
  for (const absl::Status& status :
       {inherited->stream.Step(step).status(), inherited->client.Step(step).status(),
        inherited->region.Bytes().status(), inherited->sharded.CreateSequences(1).status(),
        inherited->sequence.Release(), inherited->lease.Close()}) {
    EXPECT_THAT(status.message(), HasSubstr("must make a client of its own"));
  }
  ClientState own(address);
  inherited.reset();
  EXPECT_EQ(own.Step(0, value), value);
}

TEST(ForkedProcess, IsRefusedDisturbsNothingAndCanMakeAClient) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start threads after a fork";
#endif
  const Service service;
  auto parent = std::make_unique<ClientState>(service.server.address());
  EXPECT_EQ(parent->Step(0, 2), 2);
  const std::span<char> bytes = ValueOf(parent->region.Bytes());
  const std::jthread caller([&](const std::stop_token& stop) {
    while (!stop.stop_requested())
      EXPECT_OK(service.client.GetStatus({.timeout = absl::Minutes(1)}).status());
  });
  std::array<pid_t, 3> children{};
  for (pid_t& child : children) {
    child = fork();
    if (child != 0) continue;
    alarm(60);
    try {
      RunChild(parent, bytes, static_cast<float>(getpid() % 1000));
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    static_cast<void>(std::fflush(stdout));
    _exit(HasFailure() ? 1 : 0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(bytes[0], 0);
  EXPECT_EQ(parent->Step(1, 4), 3);
  EXPECT_OK(parent->sharded.CreateSequences(1).status());
}

// A yield to another thread counts as an involuntary switch, and a sleep does not.
TEST(Polling, DoesNotGiveABusyCoreAwayAtEachStep) {
  constexpr int kSteps = 400;
  cpu_set_t all{};
  cpu_set_t core{};
  cpu_set_t others{};
  sched_getaffinity(0, sizeof(all), &all);
  CPU_SET(sched_getcpu(), &core);
  CPU_XOR(&others, &all, &core);
  if (CPU_COUNT(&others) == 0) GTEST_SKIP() << "the server needs a core of its own";
  // A yield to the server is wanted, and must not be counted, so the server runs elsewhere.
  sched_setaffinity(0, sizeof(others), &others);
  const Service service;
  sched_setaffinity(0, sizeof(all), &all);
  const Pool pool = ValueOf(Pool::Create(service.lease, TinySpec(v1::PAGE_OWNER_CALLER)));
  const std::jthread spinner([&](const std::stop_token& stop) {
    sched_setaffinity(0, sizeof(core), &core);
    while (!stop.stop_requested()) continue;
  });
  const auto switches = [&](absl::Duration poll_for) {
    rusage use{};
    std::jthread([&] {
      sched_setaffinity(0, sizeof(core), &core);
      client::StepStream stream(service.client, {.poll_for = poll_for});
      for (int i = 0; i < kSteps; ++i) EXPECT_EQ(OnlyValue(stream.Step(SlotStep(pool, 1))), 1);
      getrusage(RUSAGE_THREAD, &use);
    }).join();
    return use.ru_nivcsw;
  };
  // Long enough that each step polls, however slow the machine.
  EXPECT_LT(switches(absl::Milliseconds(100)), switches(absl::ZeroDuration()) + kSteps / 2);
}

}  // namespace
}  // namespace attnd::test
