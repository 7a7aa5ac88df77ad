// Threads that run tasks in the order of their arrival.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

namespace attnd {

// Every task runs exactly once; the destructor waits for that. All methods are thread-safe.
class TaskQueue {
 public:
  explicit TaskQueue(int threads);

  // A task whose `stop` has been requested must return quickly.
  void Post(std::function<void()> task, std::stop_token stop = {});

  // Runs the waiting tasks that have been stopped, on this thread, so that they let go of their
  // memory without waiting for their turn.
  void FlushStopped();

  // Tasks waiting or running.
  int load() const;

 private:
  struct Task {
    std::function<void()> run;
    std::stop_token stop;
  };

  void Work(const std::stop_token& closing);

  mutable std::mutex mutex_;
  std::condition_variable_any posted_;
  std::list<Task> waiting_;
  int running_ = 0;
  std::vector<std::jthread> threads_;  // Last, so that they end before the rest is destroyed.
};

}  // namespace attnd
