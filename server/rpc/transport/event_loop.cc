#include "server/rpc/transport/event_loop.h"

#include <sys/eventfd.h>

namespace attnd::rpc {
namespace {

thread_local EventLoop::Task continuation;
thread_local EventLoop::Clock::time_point poll_until;

}  // namespace

EventLoop::EventLoop(int threads)
    : epoll_(epoll_create1(EPOLL_CLOEXEC)), doorbell_(eventfd(1, EFD_CLOEXEC)) {
  Control(EPOLL_CTL_ADD, doorbell_.get(), EPOLLONESHOT);
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

EventLoop::~EventLoop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  Control(EPOLL_CTL_MOD, doorbell_.get(), EPOLLIN);
}

void EventLoop::Control(int operation, int descriptor, uint32_t events) const {
  epoll_event event{.events = events, .data = {.fd = descriptor}};
  epoll_ctl(epoll_.get(), operation, descriptor, &event);
}

void EventLoop::Watch(int descriptor, Task on_ready) {
  const std::lock_guard lock(mutex_);
  watched_[descriptor] = std::move(on_ready);
  Control(EPOLL_CTL_ADD, descriptor, EPOLLIN | EPOLLONESHOT);
}

void EventLoop::Rearm(int descriptor, bool also_writable) const {
  Control(EPOLL_CTL_MOD, descriptor, EPOLLIN | EPOLLONESHOT | (also_writable ? EPOLLOUT : 0U));
}

void EventLoop::Forget(int descriptor) {
  Control(EPOLL_CTL_DEL, descriptor, 0);
  const std::lock_guard lock(mutex_);
  watched_.erase(descriptor);
}

void EventLoop::Post(Task task) {
  const std::lock_guard lock(mutex_);
  posted_.push_back(std::move(task));
  if (posted_.size() == 1 && !stopping_) Rearm(doorbell_.get());
}

void EventLoop::Continue(Task task) { continuation = std::move(task); }

void EventLoop::KeepPolling(std::chrono::microseconds time) { poll_until = Clock::now() + time; }

void EventLoop::Work() {
  while (!stopping_) {
    epoll_event event{};
    if (!Poll(event) && epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    for (Task task = TaskFor(event.data.fd); task; task = std::exchange(continuation, {})) task();
  }
}

bool EventLoop::Poll(epoll_event& event) {
  const Clock::duration left = poll_until - Clock::now();
  if (left <= Clock::duration::zero()) return false;
  const auto arrived = [&] { return epoll_wait(epoll_.get(), &event, 1, 0) == 1; };
  const std::unique_lock poller(poller_, std::try_to_lock);
  return poller && spinner_.YieldingUntil(arrived, left);
}

EventLoop::Task EventLoop::TaskFor(int descriptor) {
  const std::lock_guard lock(mutex_);
  if (descriptor != doorbell_.get()) {
    const auto found = watched_.find(descriptor);
    return found == watched_.end() ? nullptr : found->second;
  }
  if (stopping_ || posted_.empty()) return nullptr;
  Task task = std::move(posted_.front());
  posted_.pop_front();
  if (!posted_.empty()) Rearm(doorbell_.get());
  return task;
}

}  // namespace attnd::rpc
