// A client that steps on its own thread, whatever befalls the server's other clients.
#pragma once

#include <atomic>
#include <thread>

#include "tests/channel/fixture.h"

namespace attnd::test {

// It repeats one step, and expects the bits that Step gave before it began.
class Bystander {
 public:
  Bystander(const client::Client& client, Transport transport)
      : lease_(ValueOf(client::Lease::Open(client))),
        channel_(ValueOf(model_.cache().OpenChannel({.transport = transport}))) {
    model_.Feed(kHistory, 1);
    expected_ = model_.Feed(kTokens, 2);
    thread_ = std::jthread([this](const std::stop_token& stop) {
      EXPECT_NO_THROW(Repeat(stop));
      ended_ = true;
    });
  }

  const Model& model() const { return model_; }

  // Whether a step that begins after now gives the right results.
  bool GoesOn() const {
    const int64_t goal = steps_ + 2;
    return Eventually([&] { return steps_ >= goal || ended_; }) && !ended_;
  }

 private:
  inline static const Tokens kHistory = {21, 6, 1};
  inline static const Tokens kTokens = {1, 1, 9};

  void Repeat(const std::stop_token& stop) {
    const Forward fresh = RandomForward(model_.spec(), kTokens, 2);
    for (; !stop.stop_requested(); ++steps_) {
      model_.Truncate(kHistory);
      Forward forward = fresh;
      ASSERT_OK(RunOnChannel(channel_, model_.BatchFor(kTokens), forward));
      ASSERT_OK(CompareOutputs(forward, expected_));
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  client::Lease lease_;
  Model model_{lease_, ModelSpec()};
  Channel channel_;
  Forward expected_;
  std::atomic<int64_t> steps_ = 0;
  std::atomic<bool> ended_ = false;
  std::jthread thread_;
};

}  // namespace attnd::test
