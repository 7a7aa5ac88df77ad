// Either side of a channel is killed or stopped at a random layer.
//
// ATTND_TEST_ROUNDS is the number of rounds. Each is a test, so GTEST_TOTAL_SHARDS and
// GTEST_SHARD_INDEX deal them to processes. With an NVIDIA GPU, the tensors lie there.
#include <csignal>
#include <cstdlib>

#include <sys/wait.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "tests/channel/bystander.h"
#include "tests/channel/round.h"

namespace attnd::test {
namespace {

// A bound on a hang, beyond the step's timeout. It is far below the timeout of a round that kills.
constexpr absl::Duration kSlack = absl::Seconds(15);

std::vector<Round> Rounds() {
  const char* const given = std::getenv("ATTND_TEST_ROUNDS");
  const int count = given == nullptr ? 24 : std::stoi(given);
  std::vector<Round> rounds;
  rounds.reserve(count);
  for (int number = 0; number < count; ++number) rounds.emplace_back(number);
  return rounds;
}

// A model with a history, and what the round's step should make of it.
struct Trial {
  Trial(const Round& round, const ServerProcess& server)
      : round(round), lease(ValueOf(client::Lease::Open(client::Client(server.address())))) {
    const Tokens history = {14, 3, 8};
    model.Feed(history, 0);
    before = model.State();
    expected = model.Feed(round.tokens, round.number);
    after = model.State();
    model.Truncate(history);
  }

  Channel Open() const { return ValueOf(model.cache().OpenChannel({TestGpu(), round.transport})); }
  client::Batch batch() const { return model.BatchFor(round.tokens); }

  // The step has left nothing, so it can run now.
  void ExpectCanStepAgain(Channel& channel) {
    ASSERT_TRUE(Eventually([&] { return model.State() == before; })) << model.State();
    Forward forward = RandomForward(model.spec(), round.tokens, round.number);
    ASSERT_OK(RunOnChannel(channel, batch(), forward, {TestGpu()}));
    EXPECT_OK(CompareOutputs(forward, expected));
    EXPECT_EQ(model.State(), after);
    EXPECT_TRUE(model.ReleaseFreesAll());
  }

  const Round round;
  const client::Lease lease;
  Model model{lease, ModelSpec()};
  std::string before;
  std::string after;
  Forward expected;
};

class Signals : public testing::TestWithParam<Round> {
 protected:
  static void ExpectReleasedInTime(absl::Time start) {
    const absl::Duration due = round().signal == SIGSTOP ? round().timeout() : absl::ZeroDuration();
    EXPECT_LT(absl::Now() - start, due + kSlack);
  }
  static const Round& round() { return GetParam(); }
  // On StepStream each layer is a call of its own, and End asks the server nothing.
  static bool by_calls() { return round().transport == Transport::kStream; }

  static void HitClient(const Bystander& bystander) {
    Trial trial(round(), SharedServer());
    trial.model.HandOver();
    Process victim("channel_test",
                   {"--victim", absl::StrCat(round().number), SharedServer().address(),
                    absl::StrCat(TestGpu()), trial.batch()->ShortDebugString()});
    siginfo_t how{};
    ASSERT_EQ(waitid(P_PID, victim.pid(), &how, WEXITED | WSTOPPED | WNOWAIT), 0);
    ASSERT_EQ(how.si_status, round().signal) << victim.err();
    const absl::Time start = absl::Now();
    EXPECT_TRUE(bystander.GoesOn());
    if (!by_calls()) {
      ASSERT_TRUE(Eventually([&] { return trial.model.State() == trial.before; }));
      ExpectReleasedInTime(start);
    }
    if (round().signal == SIGSTOP) {
      victim.Signal(SIGCONT);
      const bool committed = by_calls() && victim.Wait() == 0;
      ASSERT_EQ(victim.Wait(), committed ? 0 : kStepFailed) << victim.err();
      EXPECT_EQ(trial.model.State(), committed ? trial.after : trial.before);
    }
    trial.model.HandOver();
    if (by_calls()) trial.model.Truncate(trial.model.lengths());
    Channel channel = trial.Open();
    trial.ExpectCanStepAgain(channel);
  }

  static absl::Status HitServer(const Trial& trial, Channel& channel, const ServerProcess& server) {
    const absl::Time start = absl::Now();
    absl::Status ended =
        StepAndSignal(round(), channel, TestGpu(), trial.batch(), trial.expected, server.pid());
    ExpectReleasedInTime(start);
    EXPECT_TRUE(by_calls() || !ended.ok());
    return ended;
  }

  static void KillServer() {
    const ServerProcess server(ServerArguments());
    const Trial trial(round(), server);
    Channel channel = trial.Open();
    const absl::Status ended = HitServer(trial, channel, server);
    EXPECT_TRUE(ended.ok() || client::IsCacheLost(ended)) << ended;
    EXPECT_PRED1(client::IsCacheLost,
                 channel.Begin(trial.batch(), 0, {.reconnect_for = absl::Milliseconds(100)}));
  }

  static void StopServer() {
    Trial trial(round(), SharedServer());
    Channel channel = trial.Open();
    absl::Status ended;
    {
      const absl::Cleanup resume = [] { SharedServer().Signal(SIGCONT); };
      ended = HitServer(trial, channel, SharedServer());
    }
    EXPECT_TRUE(ended.ok() || absl::IsDeadlineExceeded(ended)) << ended;
    if (ended.ok() || absl::StrContains(ended.message(), "truncate")) {
      trial.model.Truncate(trial.model.lengths());
    }
    SCOPED_TRACE(ended);
    trial.ExpectCanStepAgain(channel);
  }
};
INSTANTIATE_TEST_SUITE_P(Round, Signals, testing::ValuesIn(Rounds()),
                         testing::PrintToStringParamName());

// The bystander's server is the one that is stopped, but not the one that is killed.
TEST_P(Signals, TheOtherSideIsReleasedAndNothingLeaks) {
  if (round().transport == Transport::kUcx && !HasUcx()) GTEST_SKIP() << "there is no UCX";
  const Bystander bystander(client::Client(SharedServer().address()),
                            round().number / 12 % 2 == 0 ? Transport::kMemory : round().transport);
  if (!round().hits_server) {
    HitClient(bystander);
  } else {
    round().signal == SIGKILL ? KillServer() : StopServer();
  }
  EXPECT_TRUE(bystander.GoesOn());
}

}  // namespace
}  // namespace attnd::test
