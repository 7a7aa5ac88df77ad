// A turn that is always over, so that a call runs in as many pieces as its device can make.
#pragma once

#include "kernels/api/backend.h"

namespace attnd::test {

class BriefTurn final : public Turn {
 public:
  // The run is stopped while it waits for the turn with that number, counted from 1.
  explicit BriefTurn(int stopped_at = 0) : stopped_at_(stopped_at) {}

  RunControl control() {
    return {.stop = stop_.get_token(), .turn = this, .piece = Seconds(1e-12)};
  }
  int turns() const { return turns_; }
  bool held() const { return held_; }

  bool Take(const std::stop_token& stop) override {
    if (++turns_ == stopped_at_) stop_.request_stop();
    return held_ = !stop.stop_requested();
  }
  bool Expired() override { return true; }
  void Release() override { held_ = false; }

 private:
  const int stopped_at_;
  std::stop_source stop_;
  int turns_ = 0;
  bool held_ = false;
};

}  // namespace attnd::test
