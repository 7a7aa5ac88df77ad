#include "server/engine/queue/decode_queue.h"

#include <algorithm>
#include <utility>

#include "server/engine/queue/batching.h"

namespace attnd::engine {
namespace {

// How often a call that is ahead of its share looks whether the long call has caught up.
constexpr std::chrono::milliseconds kCatchUp(1);
// How long before the expected end of a launch the next is taken from the queue. It covers waking a
// thread, planning and staging.
constexpr std::chrono::microseconds kLead(200);

Clock::duration EstimateOf(std::span<const Job> jobs) {
  Seconds total = jobs.front().estimate.shareable;
  for (const Job& job : jobs) total += job.estimate.marginal();
  return std::chrono::duration_cast<Clock::duration>(total);
}

}  // namespace

DecodeQueue::DecodeQueue(Launch launch, const Limits& limits, TurnQueue& turns,
                         prometheus::Gauge& depth)
    : launch_(std::move(launch)), limits_(limits), turns_(turns), depth_(depth) {
  for (int i = 0; i < limits.launches; ++i) {
    threads_.emplace_back([this](const std::stop_token& closing) { Work(closing); });
  }
}

void DecodeQueue::Submit(Job job, Thread thread) {
  std::unique_lock lock(mutex_);
  if (thread == Thread::kAny && flights_.empty() && waiting_.empty() &&
      turns_.BeginShort(job.call.identity)) {
    return Run({&job, 1}, lock);
  }
  waiting_.push_back(std::move(job));
  depth_.Increment();
  const bool wake = MayLaunch();
  lock.unlock();
  if (wake) ready_.notify_one();
}

void DecodeQueue::FlushStopped() {
  std::list<Job> stopped;
  {
    const std::lock_guard lock(mutex_);
    for (auto next = waiting_.begin(); next != waiting_.end();) {
      const auto job = next++;
      if (job->call.stop.stop_requested()) stopped.splice(stopped.end(), waiting_, job);
    }
  }
  for (const Job& job : stopped) {
    depth_.Decrement();
    job.call.done(absl::CancelledError("stopped in the queue"));
  }
}

int DecodeQueue::load() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(waiting_.size() + flights_.size());
}

bool DecodeQueue::MayLaunch() const {
  return !waiting_.empty() && !enqueuing_ && std::ssize(flights_) < limits_.launches;
}

scheduler::FairShare DecodeQueue::ExpectedShare() const {
  scheduler::FairShare share = turns_.share();
  for (const Flight& flight : flights_) {
    for (const Job& job : flight.jobs) share.Charge(job.call.identity, job.estimate.whole);
  }
  return share;
}

void DecodeQueue::Run(std::span<Job> jobs, std::unique_lock<std::mutex>& lock) {
  const Clock::time_point start = Clock::now();
  const Clock::duration estimate = EstimateOf(jobs);
  const Clock::time_point free =
      flights_.empty() ? start : std::max(start, flights_.back().expected_end);
  const auto flight = flights_.insert(flights_.end(), {jobs, estimate, free + estimate});
  enqueuing_ = true;
  lock.unlock();

  bool enqueued = false;
  launch_(jobs, [&] {
    if (std::exchange(enqueued, true)) return;
    const std::lock_guard relock(mutex_);
    enqueuing_ = false;
    if (MayLaunch()) ready_.notify_one();
  });
  const Clock::time_point end = Clock::now();
  turns_.EndShort(jobs, end - start);

  lock.lock();
  if (!enqueued) enqueuing_ = false;
  // The launch behind this one has only just begun to compute.
  if (const auto next = flights_.erase(flight); next != flights_.end()) {
    next->expected_end = end + next->estimate;
  }
  if (MayLaunch()) ready_.notify_one();
  lock.unlock();
  for (const Job& job : jobs) job.call.done(job.result);
}

void DecodeQueue::Work(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  while (ready_.wait(lock, closing, [this] { return MayLaunch(); })) {
    if (!flights_.empty()) {
      if (const auto due = flights_.back().expected_end - kLead; Clock::now() < due) {
        ready_.wait_until(lock, due);
        continue;
      }
    }
    const scheduler::FairShare share = ExpectedShare();
    const auto first = std::ranges::min_element(
        waiting_, {}, [&](const Job& job) { return share.Used(job.call.identity); });
    if (!turns_.BeginShort(first->call.identity)) {
      ready_.wait_for(lock, kCatchUp);
      continue;
    }
    {
      std::vector<Job> jobs = TakeBatch(waiting_, first, limits_.longest, share);
      depth_.Decrement(static_cast<double>(jobs.size()));
      Run(jobs, lock);
    }
    lock.lock();
  }
}

}  // namespace attnd::engine
