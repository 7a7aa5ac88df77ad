#include "server/engine/queue/decode_queue.h"

#include "server/engine/queue/batching.h"

namespace attnd::engine {
namespace {

// How often a call that is ahead of its share looks whether the long call has caught up.
constexpr std::chrono::milliseconds kCatchUp(1);

}  // namespace

DecodeQueue::DecodeQueue(Launch launch, Seconds longest, TurnQueue& turns, prometheus::Gauge& depth)
    : launch_(std::move(launch)),
      longest_(longest),
      turns_(turns),
      depth_(depth),
      thread_([this](const std::stop_token& closing) { Work(closing); }) {}

void DecodeQueue::Submit(Job job, Thread thread) {
  std::unique_lock lock(mutex_);
  if (thread == Thread::kAny && !busy_ && waiting_.empty() &&
      turns_.BeginShort(job.call.identity)) {
    return Run({&job, 1}, lock);
  }
  waiting_.push_back(std::move(job));
  depth_.Increment();
  const bool idle = !busy_;
  lock.unlock();
  if (idle) ready_.notify_one();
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
  return static_cast<int>(waiting_.size()) + (busy_ ? 1 : 0);
}

void DecodeQueue::Run(std::span<Job> jobs, std::unique_lock<std::mutex>& lock) {
  busy_ = true;
  lock.unlock();
  launch_(jobs);
  turns_.EndShort(jobs);
  lock.lock();
  busy_ = false;
  if (!waiting_.empty()) ready_.notify_one();
  lock.unlock();
  for (const Job& job : jobs) job.call.done(job.result);
}

void DecodeQueue::Work(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  while (ready_.wait(lock, closing, [this] { return !busy_ && !waiting_.empty(); })) {
    const scheduler::FairShare share = turns_.share();
    const auto first = std::ranges::min_element(
        waiting_, {}, [&](const Job& job) { return share.Used(job.call.identity); });
    if (!turns_.BeginShort(first->call.identity)) {
      ready_.wait_for(lock, kCatchUp);
      continue;
    }
    {
      std::vector<Job> jobs = TakeBatch(waiting_, first, longest_, share);
      depth_.Decrement(static_cast<double>(jobs.size()));
      Run(jobs, lock);
    }
    lock.lock();
  }
}

}  // namespace attnd::engine
