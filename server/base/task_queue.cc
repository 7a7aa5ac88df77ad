#include "server/base/task_queue.h"

namespace attnd {

TaskQueue::TaskQueue(int threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& closing) { Work(closing); });
  }
}

void TaskQueue::Post(std::function<void()> task, std::stop_token stop) {
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back({std::move(task), std::move(stop)});
  }
  posted_.notify_one();
}

void TaskQueue::FlushStopped() {
  std::list<Task> stopped;
  {
    const std::lock_guard lock(mutex_);
    for (auto next = waiting_.begin(); next != waiting_.end();) {
      const auto task = next++;
      if (task->stop.stop_requested()) stopped.splice(stopped.end(), waiting_, task);
    }
  }
  for (const Task& task : stopped) task.run();
}

int TaskQueue::load() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(waiting_.size()) + running_;
}

void TaskQueue::Work(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, closing, [this] { return !waiting_.empty(); })) {
    std::function<void()> task = std::move(waiting_.front().run);
    waiting_.pop_front();
    ++running_;
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    --running_;
  }
}

}  // namespace attnd
