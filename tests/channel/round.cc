#include "tests/channel/round.h"

#include <csignal>
#include <random>
#include <thread>

#include <sys/wait.h>
#include <unistd.h>

#include "tests/channel/fixture.h"

namespace attnd::test {

Round::Round(int number)
    : number(number),
      transport(kChannelTransports.at(number % 3)),
      hits_server(number / 3 % 2 == 1),
      signal(number / 6 % 2 == 1 ? SIGSTOP : SIGKILL) {
  std::mt19937 random(number);
  layer = static_cast<int>(random() % kModelLayers);
  moment = static_cast<Moment>(random() % 3);
  delay = std::chrono::microseconds(random() % 500);
  tokens = {1, static_cast<int64_t>(1 + random() % 40), 1};
}

absl::Duration Round::timeout() const {
  return signal == SIGSTOP ? absl::Seconds(1) : absl::Minutes(10);
}

void PrintTo(const Round& round, std::ostream* out) {
  *out << round.number << (round.signal == SIGSTOP ? "_stop_" : "_kill_")
       << (round.hits_server ? "server_" : "client_") << testing::PrintToString(round.transport);
}

absl::Status StepAndSignal(const Round& round, Channel& channel, int gpu,
                           const client::Batch& batch, const Forward& expected, pid_t victim) {
  const Forward forward = RandomForward(ModelSpec(), round.tokens, round.number);
  std::vector<client::Tensors> views;
  for (const LayerCall& layer : forward) views.push_back(layer.views());
  const PlacedLayers placed = ValueOf(PlacedLayers::On(gpu, views));
  const client::CallOptions options = {.timeout = round.timeout(),
                                       .reconnect_for = absl::Milliseconds(100)};
  const auto strike = [&] {
    kill(victim, round.signal);
    siginfo_t unused{};
    if (victim != getpid()) waitid(P_PID, victim, &unused, WEXITED | WSTOPPED | WNOWAIT);
  };
  cli::Check(channel.Begin(batch, 0, options));
  {
    std::jthread timer;
    // As on a GPU, the layers go on after an error, and only End is asked.
    for (int i = 0; i < kModelLayers; ++i) {
      const auto now = [&](Round::Moment at) { return i == round.layer && at == round.moment; };
      if (now(Round::Moment::kBeforePost)) strike();
      if (now(Round::Moment::kDelayed)) {
        timer = std::jthread([&] {
          std::this_thread::sleep_for(round.delay);
          strike();
        });
      }
      channel.Post(forward[i].settings, placed[i], nullptr, options).IgnoreError();
      if (now(Round::Moment::kAfterPost)) strike();
      channel.Wait(options).IgnoreError();
    }
  }
  absl::Status ended = channel.End(options).status();
  if (ended.ok()) {
    cli::Check(placed.Fetch());
    cli::Check(CompareOutputs(forward, expected));
  }
  return ended;
}

int RunVictim(const Round& round, const std::string& address, int gpu, const std::string& batch) {
  const auto lease = ValueOf(client::Lease::Open(client::Client(address), absl::Seconds(20)));
  const auto wanted = std::make_shared<v1::StepBatch>(FromText<v1::StepBatch>(batch));
  const auto pool = ValueOf(client::Pool::Borrow(lease, wanted->pool()));
  Channel channel = ValueOf(pool.OpenChannel({gpu, round.transport}));
  Model twin(lease, ModelSpec());
  Tokens history;
  for (const v1::StepSequence& each : wanted->sequences()) history.push_back(each.position());
  twin.Feed(history, 0);
  const Forward expected = twin.Feed(round.tokens, round.number);
  return StepAndSignal(round, channel, gpu, wanted, expected, getpid()).ok() ? 0 : kStepFailed;
}

}  // namespace attnd::test
