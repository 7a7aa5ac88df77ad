#include "server/rpc/busy_poll.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include <sys/epoll.h>

namespace attnd::rpc {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<Clock::time_point> poll_until;

}  // namespace

void KeepPolling(std::chrono::microseconds time) {
  poll_until.store(Clock::now() + time, std::memory_order_relaxed);
}

}  // namespace attnd::rpc

// gRPC has no option for this, and lets only one thread at a time wait on its sockets, so no thread
// of ours could poll in its place. This definition takes the place of the C library's.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int epoll_wait(int epoll, epoll_event* events, int most, int timeout_ms) {
  using attnd::rpc::Clock;
  using std::chrono::milliseconds;
  const Clock::time_point start = Clock::now();
  int left = timeout_ms;
  for (Clock::time_point now = start;
       left != 0 && now < attnd::rpc::poll_until.load(std::memory_order_relaxed);) {
    if (const int ready = epoll_pwait(epoll, events, most, 0, nullptr); ready != 0) return ready;
    std::this_thread::yield();
    now = Clock::now();
    const auto spent = static_cast<int>(std::chrono::floor<milliseconds>(now - start).count());
    if (timeout_ms > 0) left = std::max(timeout_ms - spent, 0);
  }
  return epoll_pwait(epoll, events, most, left, nullptr);
}
