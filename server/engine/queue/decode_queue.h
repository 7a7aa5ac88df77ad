// A device's queue of short calls. It takes the oldest call of the identity that has used least of
// the device, launches with it those that are waiting and compatible, and never waits for more.
//
// On a device that takes several launches at once, the next is enqueued shortly before the last is
// expected to end. The device then has no gap between them, and calls that arrive until that moment
// still share the launch.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include <prometheus/gauge.h>

#include "absl/functional/function_ref.h"
#include "server/engine/queue/job.h"
#include "server/engine/queue/turn_queue.h"

namespace attnd::engine {

// All methods are thread-safe. The destructor waits for the calls to end.
class DecodeQueue {
 public:
  // Runs the jobs and sets their results. The queue starts no other launch until this one has
  // called `enqueued` or has returned.
  using Launch = std::function<void(std::span<Job>, absl::FunctionRef<void()> enqueued)>;

  struct Limits {
    Seconds longest;   // The largest estimate of a launch that several calls share.
    int launches = 1;  // In flight at once. Each has a thread.
  };

  // The launches pass the long calls of `turns`, which is borrowed.
  DecodeQueue(Launch launch, const Limits& limits, TurnQueue& turns, prometheus::Gauge& depth);

  // With Thread::kAny and an idle queue, the job has ended when this returns, unless its identity
  // has had more than its share.
  void Submit(Job job, Thread thread);
  // Ends the waiting calls that have been stopped.
  void FlushStopped();
  // Calls waiting, and launches in flight.
  int load() const;

 private:
  struct Flight {
    std::span<Job> jobs;
    Clock::duration estimate;
    Clock::time_point expected_end;
  };

  // These need mutex_.
  bool MayLaunch() const;
  // The device's shares, counting the launches in flight at their estimates.
  scheduler::FairShare ExpectedShare() const;
  // Launches the jobs, waits for them and tells their callers. It releases `lock` to do so.
  void Run(std::span<Job> jobs, std::unique_lock<std::mutex>& lock);

  void Work(const std::stop_token& closing);

  const Launch launch_;
  const Limits limits_;
  TurnQueue& turns_;
  prometheus::Gauge& depth_;
  mutable std::mutex mutex_;
  std::condition_variable_any ready_;
  std::list<Job> waiting_;
  std::list<Flight> flights_;          // The oldest first.
  bool enqueuing_ = false;             // The device has yet to take the newest flight.
  std::vector<std::jthread> threads_;  // Last, so that they end before the rest is destroyed.
};

}  // namespace attnd::engine
