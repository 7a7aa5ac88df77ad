// A device's queue of short calls. It takes the oldest call of the identity that has used least of
// the device, launches with it those that are waiting and compatible, and never waits for more.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <span>
#include <thread>

#include <prometheus/gauge.h>

#include "server/engine/queue/job.h"
#include "server/engine/queue/turn_queue.h"

namespace attnd::engine {

// All methods are thread-safe. The destructor waits for the calls to end.
class DecodeQueue {
 public:
  // Runs the jobs and sets their results. The queue makes one such call at a time.
  using Launch = std::function<void(std::span<Job>)>;

  // A launch of several calls is estimated at no more than `longest`. The launches pass the long
  // calls of `turns`, which is borrowed.
  DecodeQueue(Launch launch, Seconds longest, TurnQueue& turns, prometheus::Gauge& depth);

  // With Thread::kAny and an idle queue, the job has ended when this returns, unless its identity
  // has had more than its share.
  void Submit(Job job, Thread thread);
  // Ends the waiting calls that have been stopped.
  void FlushStopped();
  // Calls waiting, and the launch that is running.
  int load() const;

 private:
  // Launches the jobs, frees the queue and tells their callers. It releases `lock` to do so.
  void Run(std::span<Job> jobs, std::unique_lock<std::mutex>& lock);
  void Work(const std::stop_token& closing);

  const Launch launch_;
  const Seconds longest_;
  TurnQueue& turns_;
  prometheus::Gauge& depth_;
  mutable std::mutex mutex_;
  std::condition_variable_any ready_;
  std::list<Job> waiting_;
  bool busy_ = false;
  std::jthread thread_;  // Last, so that it ends before the rest is destroyed.
};

}  // namespace attnd::engine
