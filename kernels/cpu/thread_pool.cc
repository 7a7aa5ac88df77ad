#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <new>

#include <pthread.h>
#include <sched.h>

namespace attnd::cpu {
namespace {

// Where the system refuses, the thread runs unpinned and gives the same results.
void PinThisThread(const std::vector<int>& cpus) {
  std::vector<cpu_set_t> set(std::ranges::max(cpus) / CPU_SETSIZE + 1);
  const size_t bytes = set.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, set.data());
  pthread_setaffinity_np(pthread_self(), bytes, set.data());
}

}  // namespace

const WorkItem* ItemQueue::Next(size_t domain) {
  for (size_t tried = 0; tried < taken_.size(); ++tried) {
    const size_t source = (domain + tried) % taken_.size();
    const size_t index = taken_[source].fetch_add(1, std::memory_order_relaxed);
    if (index < plan_.domains[source].size()) return &plan_.domains[source][index];
  }
  return nullptr;
}

ThreadPool::ThreadPool(const std::vector<Seat>& seats) {
  for (const Seat& seat : seats) {
    threads_.emplace_back([this, seat](const std::stop_token& stop) { Work(seat, stop); });
  }
}

absl::Status ThreadPool::RunOnAll(const Task& task) {
  const std::lock_guard turn(turn_);
  std::unique_lock lock(mutex_);
  task_ = &task;
  running_ = threads_.size();
  out_of_memory_ = false;
  ++round_;
  started_.notify_all();
  ended_.wait(lock, [this] { return running_ == 0; });
  return out_of_memory_ ? absl::ResourceExhaustedError("a worker ran out of memory")
                        : absl::OkStatus();
}

void ThreadPool::Work(const Seat& seat, const std::stop_token& stop) {
  PinThisThread(seat.cpus);
  pthread_setname_np(pthread_self(), "attnd-worker");
  std::vector<float> scratch;
  uint64_t last_round = 0;
  std::unique_lock lock(mutex_);
  while (started_.wait(lock, stop, [&] { return round_ != last_round; })) {
    last_round = round_;
    lock.unlock();
    bool out_of_memory = false;
    try {
      (*task_)(seat.domain, scratch);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    lock.lock();
    out_of_memory_ |= out_of_memory;
    if (--running_ == 0) ended_.notify_one();
  }
}

}  // namespace attnd::cpu
