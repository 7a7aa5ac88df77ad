// Pinned worker threads that execute a plan.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cpu/host/host.h"
#include "kernels/cpu/host/item_queue.h"
#include "kernels/cpu/host/preemption.h"

namespace attnd::cpu {

class ThreadPool;

// The thread that runs a task, as the task sees it.
class Worker {
 public:
  const Domain& domain() const { return domain_; }
  // Stays with the thread from task to task.
  std::vector<float>& scratch() { return scratch_; }
  // Does the high-priority task that is waiting, if any, in other scratch. A task should call this
  // often.
  void MakeWay();
  // Makes way, and then tells whether to go on.
  bool Proceed(const std::stop_token& stop) {
    MakeWay();
    return !stop.stop_requested();
  }
  // Whether the task should return with its work unfinished. It is then run again, in its call's
  // next turn. Ask only after some work, so that every turn makes progress.
  bool ShouldPause() const { return preemption_ != nullptr && preemption_->ShouldPause(); }
  // That of the task which the worker is about to run, or null.
  void set_preemption(Preemption* preemption) { preemption_ = preemption; }

 private:
  friend class ThreadPool;

  Domain domain_;
  std::vector<float> scratch_;
  Preemption* preemption_ = nullptr;
  // For a worker on a task that is of low priority: its pool, and itself as high-priority tasks see
  // it.
  ThreadPool* pool_ = nullptr;
  Worker* high_priority_ = nullptr;
  std::chrono::steady_clock::time_point deaf_until_;
};

class ThreadPool {
 public:
  // Takes pieces of some shared work until none is left. Once it has returned on one worker, no
  // other starts it.
  using Task = std::function<void(Worker&)>;

  // Each worker, once pinned, first calls `start` with its slot's index. This waits for them.
  explicit ThreadPool(const std::vector<CoreSlot>& slots,
                      const std::function<void(size_t)>& start = nullptr);
  ~ThreadPool();

  int size() const { return static_cast<int>(threads_.size()); }

  // Wakes up to `workers` for `task`, evenly over the homes, and blocks until it is done. Calls
  // take turns, but a high-priority one passes one that is not.
  absl::Status Run(const Task& task, int64_t workers, bool high_priority);
  // Runs `task` on the calling thread.
  static absl::Status RunHere(const Task& task);

 private:
  friend class Worker;

  // One call at a time. `open` changes under mutex_, like all but `turn`.
  struct WorkQueue {
    std::mutex turn;
    std::condition_variable ended;
    std::atomic<bool> open = false;  // Whether workers may still join.
    const Task* task = nullptr;
    int running = 0;
    absl::Status status;
  };

  // The workers of one home that wait for a task.
  struct Sleepers {
    std::condition_variable opened;
    int count = 0;  // Under mutex_.
  };

  // Releases `lock`, and wakes up to `workers` of those that were asleep while it was held.
  void Wake(int64_t workers, std::unique_lock<std::mutex>& lock);
  void Serve(const Domain& domain, Sleepers& home);
  // Runs the queue's task if it is open, with `lock` released meanwhile.
  static void Join(WorkQueue& queue, Worker& worker, std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::vector<Sleepers> homes_;
  WorkQueue long_;
  WorkQueue high_priority_;
  bool closing_ = false;
  std::vector<std::jthread> threads_;  // Last, so that they end before the rest is destroyed.
};

}  // namespace attnd::cpu
