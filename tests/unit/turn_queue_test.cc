#include "server/engine/queue/turn_queue.h"

#include <array>
#include <random>

#include <gtest/gtest.h>

namespace attnd::engine {
namespace {

TEST(TurnQueue, EveryTaskRunsOnceAndOneHasTheTurnWhoeverIsStopped) {
  constexpr int kTasks = 300;
  const std::array<char, 5> identities{};
  std::vector<std::stop_source> stops(kTasks);
  std::vector<std::atomic<int>> runs(kTasks);
  std::atomic<int> computing = 0;
  std::atomic<int> finished = 0;
  const auto compute = [&](Turn& turn, const std::stop_token& stop) {
    for (int piece = 0; piece < 4; ++piece) {
      if ((piece == 0 || turn.Expired()) && !turn.Take(stop)) return;
      EXPECT_EQ(++computing, 1);
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      --computing;
    }
    ++finished;
  };
  {
    TurnQueue queue(3);
    std::mt19937 random;
    for (int i = 0; i < kTasks; ++i) {
      const std::stop_token stop = stops[i].get_token();
      queue.Post(&identities[random() % identities.size()], Seconds(1 << random() % 12), stop,
                 [&, i, stop](Turn* turn) {
                   ++runs[i];
                   if (!stop.stop_requested()) compute(*turn, stop);
                 });
      if (i % 3 != 0) continue;
      stops[random() % (i + 1)].request_stop();
      queue.FlushStopped();
    }
  }
  for (const std::atomic<int>& count : runs) EXPECT_EQ(count, 1);
  EXPECT_GE(finished, kTasks - kTasks / 3);
}

}  // namespace
}  // namespace attnd::engine
