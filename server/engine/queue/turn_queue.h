// Runs a device's long calls, each on a thread of its own, and gives them turns to compute in the
// order that scheduler::CallOrder decides. It also accounts for the short calls that pass them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "server/engine/queue/job.h"
#include "server/scheduler/fairness/call_order.h"

namespace attnd::engine {

// Every task runs exactly once; the destructor waits for that. All methods are thread-safe.
class TurnQueue {
 public:
  // A task whose stop has been requested must return quickly. It may then get a null turn.
  using Task = std::function<void(Turn* turn)>;

  explicit TurnQueue(int concurrent_calls);
  ~TurnQueue();

  void Post(IdentityKey identity, Seconds estimate, std::stop_token stop, Task task);
  // Runs the queued tasks that have been stopped, on this thread, so that they let go of their
  // memory at once.
  void FlushStopped();
  // Tasks queued or started.
  int load() const;

  // Each launch of short calls lies between these. BeginShort refuses an identity that is ahead of
  // the long call which is computing. EndShort charges the jobs, in proportion to their estimates,
  // for the time in their report, or for `elapsed` if they have none in common.
  bool BeginShort(IdentityKey identity);
  void EndShort(std::span<const Job> jobs, Seconds elapsed);
  scheduler::FairShare share() const;

 private:
  class Call;

  void Work(const std::stop_token& closing);
  bool Take(Call& call, const std::stop_token& stop);
  bool Expired();
  void Release(Call& call);

  // These need mutex_.
  // Charges the running call for the time until now, and returns that moment.
  Clock::time_point Settle();
  // Gives the next quantum to `call`, which may be null. No other call may be computing.
  void Grant(Call* call, Clock::time_point now);
  void GrantNext(Clock::time_point now);
  // Sees to it that a thread takes the next call that should start.
  void Dispatch();

  mutable std::mutex mutex_;
  scheduler::CallOrder order_;
  Call* running_ = nullptr;
  Clock::time_point settled_;
  // When the order next decides whether the running call keeps its turn: never, if it is alone.
  std::atomic<Clock::time_point> review_ = Clock::time_point::max();
  int short_launches_ = 0;  // In flight.
  int idle_threads_ = 0;
  std::condition_variable_any startable_;
  std::condition_variable emptied_;
  std::vector<std::jthread> threads_;  // Last, so that they end before the rest is destroyed.
};

}  // namespace attnd::engine
