#include "kernels/cpu/host/thread_pool.h"

#include <algorithm>
#include <latch>
#include <new>
#include <utility>

#include <pthread.h>

namespace attnd::cpu {
namespace {

// After urgent work, a worker keeps to its long task for this fraction of the time that it gave. A
// flood of urgent calls therefore slows a long one at most ninefold.
constexpr int kUrgentShare = 8;

Domain DomainOf(const Seat& seat, const std::vector<Seat>& seats) {
  size_t first = seat.domain;
  size_t last = seat.domain;
  for (const Seat& other : seats) {
    if (other.home != seat.home) continue;
    first = std::min<size_t>(first, other.domain);
    last = std::max<size_t>(last, other.domain);
  }
  return {static_cast<size_t>(seat.domain), first, last - first + 1};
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
  if (pool_ == nullptr || !pool_->urgent_.open.load(std::memory_order_relaxed)) return;
  const auto start = std::chrono::steady_clock::now();
  if (start < deaf_until_) return;
  std::unique_lock lock(pool_->mutex_);
  ThreadPool::Join(pool_->urgent_, *urgent_, lock);
  const auto end = std::chrono::steady_clock::now();
  deaf_until_ = end + (end - start) / kUrgentShare;
}

ThreadPool::ThreadPool(const std::vector<Seat>& seats, const std::function<void(size_t)>& start)
    : homes_(std::ranges::max(seats, {}, &Seat::home).home + 1) {
  const auto started = std::make_shared<std::latch>(std::ssize(seats));
  for (size_t index = 0; index < seats.size(); ++index) {
    const Domain domain = DomainOf(seats[index], seats);
    threads_.emplace_back([this, start, started, index, domain, seat = seats[index]] {
      PinThisThread(seat.cpus);
      pthread_setname_np(pthread_self(), "attnd-worker");
      if (start) start(index);
      started->count_down();
      Serve(domain, homes_[seat.home]);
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

absl::Status ThreadPool::Run(const Task& task, int64_t workers, bool urgent) {
  Lane& lane = urgent ? urgent_ : long_;
  const std::lock_guard turn(lane.turn);
  std::unique_lock lock(mutex_);
  lane.task = &task;
  lane.open = true;
  Wake(std::max<int64_t>(workers, 1), lock);
  lock.lock();
  lane.ended.wait(lock, [&] { return !lane.open && lane.running == 0; });
  return std::exchange(lane.status, absl::OkStatus());
}

absl::Status ThreadPool::RunHere(const Task& task) {
  thread_local Worker worker;
  return Attempt(task, worker);
}

void ThreadPool::Join(Lane& lane, Worker& worker, std::unique_lock<std::mutex>& lock) {
  if (!lane.open) return;
  ++lane.running;
  lock.unlock();
  const absl::Status status = Attempt(*lane.task, worker);
  lock.lock();
  lane.open = false;
  lane.status.Update(status);
  if (--lane.running == 0) lane.ended.notify_one();
}

void ThreadPool::Serve(const Domain& domain, Sleepers& home) {
  Worker urgent;
  Worker patient;
  urgent.domain_ = patient.domain_ = domain;
  patient.pool_ = this;
  patient.urgent_ = &urgent;
  std::unique_lock lock(mutex_);
  while (!closing_) {
    // The long task comes first, or a flood could keep it from starting. It makes way at once.
    Join(long_, patient, lock);
    Join(urgent_, urgent, lock);
    ++home.count;
    home.opened.wait(lock, [this] { return closing_ || long_.open || urgent_.open; });
    --home.count;
  }
}

}  // namespace attnd::cpu
