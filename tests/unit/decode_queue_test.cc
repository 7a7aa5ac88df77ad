#include "server/engine/queue/decode_queue.h"

#include <map>

#include <gmock/gmock.h>

#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::engine {
namespace {

using test::Eventually;
using testing::ElementsAre;

// A queue for a device that takes two launches, which end when the test says so.
class TwoInFlight : public testing::Test {
 protected:
  ~TwoInFlight() override { End(100); }

  // Calls of one kind can share a launch. A call's name starts with the letter of its identity.
  void Submit(const std::string& name, int32_t kind, Seconds estimate = Seconds(1e-6)) {
    const std::lock_guard lock(mutex_);
    const Problem& problem = problems_.emplace_back(test::MakeProblem(DType::kF32, kind, {{1, 1}}));
    names_[&problem] = name;
    DeviceCall call{.work = AttentionWork{&problem},
                    .done = [](const auto&) {},
                    .identity = &identities_[name[0]]};
    queue_.Submit({std::move(call), {estimate}}, Thread::kOther);
  }
  // Lets the first `count` launches end.
  void End(size_t count) { ended_ = count; }
  // The names in each launch, once there are `count` and the queue has had time to start another.
  std::vector<std::string> Launches(size_t count) {
    EXPECT_TRUE(Eventually([&] { return launched_ >= count; }));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const std::lock_guard lock(mutex_);
    return launches_;
  }

 private:
  void Launch(std::span<Job> jobs, absl::FunctionRef<void()> enqueued) {
    std::unique_lock lock(mutex_);
    std::string& names = launches_.emplace_back();
    for (const Job& job : jobs) names += names_[std::get<AttentionWork>(job.call.work).problem];
    const size_t number = ++launched_;
    lock.unlock();
    enqueued();
    Eventually([&] { return ended_ >= number; });
  }

  std::mutex mutex_;
  std::list<Problem> problems_;
  std::map<const Problem*, std::string> names_;
  std::map<char, char> identities_;
  std::vector<std::string> launches_;
  std::atomic<size_t> launched_ = 0;
  std::atomic<size_t> ended_ = 0;
  prometheus::Gauge depth_;
  TurnQueue turns_{1};
  DecodeQueue queue_{[this](std::span<Job> jobs, auto enqueued) { Launch(jobs, enqueued); },
                     {Seconds(1e4), 2},
                     turns_,
                     depth_};
};

TEST_F(TwoInFlight, TheNextIsEnqueuedWhileTheLastRunsAndTheRestShareALaunch) {
  Submit("a1", 1);
  ASSERT_THAT(Launches(1), ElementsAre("a1"));
  Submit("a2", 1);
  ASSERT_THAT(Launches(2), ElementsAre("a1", "a2"));
  Submit("a3", 1);
  Submit("a4", 1);
  ASSERT_THAT(Launches(2), ElementsAre("a1", "a2"));
  End(1);
  EXPECT_THAT(Launches(3), ElementsAre("a1", "a2", "a3a4"));
}

TEST_F(TwoInFlight, CallsGatherWhileTheLastLaunchHasLongToRun) {
  Submit("a1", 1, Seconds(1e3));
  ASSERT_THAT(Launches(1), ElementsAre("a1"));
  Submit("a2", 1);
  ASSERT_THAT(Launches(1), ElementsAre("a1"));
  Submit("a3", 1);
  End(1);
  EXPECT_THAT(Launches(2), ElementsAre("a1", "a2a3"));
}

// The launches' reports give no time, so only the one that is still in flight tells a from b.
TEST_F(TwoInFlight, ALaunchInFlightCountsAgainstItsIdentity) {
  Submit("c1", 1);
  ASSERT_THAT(Launches(1), ElementsAre("c1"));
  Submit("a1", 2);
  ASSERT_THAT(Launches(2), ElementsAre("c1", "a1"));
  Submit("a2", 3);
  Submit("b1", 4);
  End(1);
  EXPECT_THAT(Launches(3), ElementsAre("c1", "a1", "b1"));
}

}  // namespace
}  // namespace attnd::engine
