#include "server/engine/devices/watchdog.h"

#include <algorithm>

#include "server/base/pause.h"

namespace attnd::engine {
namespace {

constexpr Seconds kLongestTick(0.25);
constexpr Seconds kShortestTick(0.005);

std::jthread Every(Seconds tick, std::function<void()> step) {
  return std::jthread([tick, step = std::move(step)](const std::stop_token& closing) {
    while (Pause(closing, tick)) step();
  });
}

}  // namespace

Watchdog::Watch::Watch(Watchdog& watchdog, Seconds allowance)
    : watchdog_(watchdog), own_allowance_(allowance), allowance_(allowance) {
  const std::lock_guard lock(watchdog.mutex_);
  for (Watch* other : watchdog.watches_) {
    allowance_ = std::max(allowance_, other->own_allowance_);
    other->allowance_ = std::max(other->allowance_, own_allowance_);
  }
  watchdog.watches_.push_back(this);
}

Watchdog::Watch::~Watch() {
  const std::lock_guard lock(watchdog_.mutex_);
  std::erase(watchdog_.watches_, this);
}

Seconds Watchdog::Watch::limit() const {
  const std::lock_guard lock(watchdog_.mutex_);
  return watchdog_.limit_ + allowance_;
}

void Watchdog::Start(std::function<void()> probe, std::function<void(Seconds)> hung) {
  const bool timed = limit_ > Seconds();
  const Seconds tick = timed ? std::clamp(limit_ / 10, kShortestTick, kLongestTick) : kLongestTick;
  prober_ = Every(tick, [this, timed, probe = std::move(probe)] {
    if (timed) StopLateCalls();
    probe();
  });
  if (!timed) return;
  // Time is counted in ticks, so none passes while the process is stopped or its machine paused.
  clock_ = Every(tick, [this, tick, hung = std::move(hung)] {
    if (const Seconds elapsed = Advance(tick); elapsed > Seconds()) hung(elapsed);
  });
}

Seconds Watchdog::Advance(Seconds time) {
  const std::lock_guard lock(mutex_);
  Seconds hung{};
  for (Watch* watch : watches_) {
    if (watch->paused_) continue;
    watch->elapsed_ += time;
    if (watch->elapsed_ > 2 * (limit_ + watch->allowance_)) hung = watch->elapsed_;
  }
  return hung;
}

void Watchdog::StopLateCalls() {
  std::vector<std::stop_source> late;
  {
    const std::lock_guard lock(mutex_);
    for (const Watch* watch : watches_) {
      if (watch->elapsed_ > limit_ + watch->allowance_) late.push_back(watch->stop_);
    }
  }
  for (const std::stop_source& stop : late) stop.request_stop();
}

}  // namespace attnd::engine
