#include "kernels/cpu/host/thread_pool.h"

#include <algorithm>
#include <latch>
#include <new>
#include <utility>

#include <pthread.h>

namespace attnd::cpu {
namespace {

// After high-priority work, a worker keeps to its long task for this fraction of the time that it
// gave. A flood of high-priority calls therefore slows a long one at most ninefold.
constexpr int kHighPriorityShare = 8;

Domain DomainOf(const CoreSlot& slot, const std::vector<CoreSlot>& slots) {
  size_t first = slot.domain;
  size_t last = slot.domain;
  for (const CoreSlot& other : slots) {
    if (other.home != slot.home) continue;
    first = std::min<size_t>(first, other.domain);
    last = std::max<size_t>(last, other.domain);
  }
  return {static_cast<size_t>(slot.domain), first, last - first + 1};
}

absl::Status Attempt(const ThreadPool::Task& task, Worker& worker) {
  try {
    task(worker);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("a worker ran out of memory");
  }
  return absl::OkStatus();
}

}  // namespace

void Worker::MakeWay() {
  if (pool_ == nullptr || !pool_->high_priority_.open.load(std::memory_order_relaxed)) return;
  const auto start = std::chrono::steady_clock::now();
  if (start < deaf_until_) return;
  std::unique_lock lock(pool_->mutex_);
  ThreadPool::Join(pool_->high_priority_, *high_priority_, lock);
  const auto end = std::chrono::steady_clock::now();
  deaf_until_ = end + (end - start) / kHighPriorityShare;
}

ThreadPool::ThreadPool(const std::vector<CoreSlot>& slots, const std::function<void(size_t)>& start)
    : homes_(std::ranges::max(slots, {}, &CoreSlot::home).home + 1) {
  const auto started = std::make_shared<std::latch>(std::ssize(slots));
  for (size_t index = 0; index < slots.size(); ++index) {
    const Domain domain = DomainOf(slots[index], slots);
    threads_.emplace_back([this, start, started, index, domain, slot = slots[index]] {
      PinThisThread(slot.cpus);
      pthread_setname_np(pthread_self(), "attnd-worker");
      if (start) start(index);
      started->count_down();
      Serve(domain, homes_[slot.home]);
    });
  }
  started->wait();
}

ThreadPool::~ThreadPool() {
  std::unique_lock lock(mutex_);
  closing_ = true;
  Wake(size(), lock);
}

// Each home has an equal part of a plan's items. Workers of one home alone would read the rest from
// afar.
void ThreadPool::Wake(int64_t workers, std::unique_lock<std::mutex>& lock) {
  std::vector<int> asleep(homes_.size());
  std::ranges::transform(homes_, asleep.begin(), &Sleepers::count);
  lock.unlock();
  if (workers >= size()) {
    for (Sleepers& home : homes_) home.opened.notify_all();
    return;
  }
  for (int round = 0; round < size() && workers > 0; ++round) {
    for (size_t home = 0; home < homes_.size() && workers > 0; ++home) {
      if (round >= asleep[home]) continue;
      homes_[home].opened.notify_one();
      --workers;
    }
  }
}

absl::Status ThreadPool::Run(const Task& task, int64_t workers, bool high_priority) {
  WorkQueue& queue = high_priority ? high_priority_ : long_;
  const std::lock_guard turn(queue.turn);
  std::unique_lock lock(mutex_);
  queue.task = &task;
  queue.open = true;
  Wake(std::max<int64_t>(workers, 1), lock);
  lock.lock();
  queue.ended.wait(lock, [&] { return !queue.open && queue.running == 0; });
  return std::exchange(queue.status, absl::OkStatus());
}

absl::Status ThreadPool::RunHere(const Task& task) {
  thread_local Worker worker;
  return Attempt(task, worker);
}

void ThreadPool::Join(WorkQueue& queue, Worker& worker, std::unique_lock<std::mutex>& lock) {
  if (!queue.open) return;
  ++queue.running;
  lock.unlock();
  const absl::Status status = Attempt(*queue.task, worker);
  lock.lock();
  queue.open = false;
  queue.status.Update(status);
  if (--queue.running == 0) queue.ended.notify_one();
}

void ThreadPool::Serve(const Domain& domain, Sleepers& home) {
  Worker high_priority;
  Worker patient;
  high_priority.domain_ = patient.domain_ = domain;
  patient.pool_ = this;
  patient.high_priority_ = &high_priority;
  std::unique_lock lock(mutex_);
  while (!closing_) {
    // The long task comes first, or a flood could keep it from starting. It makes way at once.
    Join(long_, patient, lock);
    Join(high_priority_, high_priority, lock);
    ++home.count;
    home.opened.wait(lock, [this] { return closing_ || long_.open || high_priority_.open; });
    --home.count;
  }
}

}  // namespace attnd::cpu
