#include "kernels/base/spin.h"

#include <gtest/gtest.h>

namespace attnd {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

struct SetClock {
  using duration = microseconds;
  using time_point = std::chrono::time_point<SetClock, duration>;
  static time_point now() { return time; }
  static inline time_point time;
};

// The polls of a wait in vain, each of which takes `each`.
int PollsOf(Spinner<SetClock>& spinner, microseconds each) {
  int polls = 0;
  const auto never = [&] {
    SetClock::time += each;
    ++polls;
    return false;
  };
  EXPECT_FALSE(spinner.Until(never, milliseconds(10)));
  return polls;
}

TEST(Spinner, StopsPollingForAWhileOnceItHasLostItsCore) {
  Spinner<SetClock> spinner;
  EXPECT_EQ(PollsOf(spinner, microseconds(10)), 1000);
  EXPECT_EQ(PollsOf(spinner, milliseconds(3)), 1);
  SetClock::time += milliseconds(290);
  EXPECT_EQ(PollsOf(spinner, microseconds(10)), 1);
  EXPECT_TRUE(spinner.Until([] { return true; }, milliseconds(10)));
  SetClock::time += milliseconds(10);
  EXPECT_EQ(PollsOf(spinner, microseconds(10)), 1000);
}

}  // namespace
}  // namespace attnd
