// Pinned worker threads that execute a plan.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "kernels/api/plan.h"
#include "kernels/cpu/host.h"

namespace attnd::cpu {

// Hands out a plan's items. Thread-safe.
class ItemQueue {
 public:
  explicit ItemQueue(const Plan& plan) : plan_(plan), taken_(plan.domains.size()) {}

  // The next item of `domain`. Once that has none, another domain's, since a cold cache costs less
  // than an idle core. Null when all are taken.
  const WorkItem* Next(size_t domain);

 private:
  const Plan& plan_;
  std::vector<std::atomic<size_t>> taken_;
};

class ThreadPool {
 public:
  // Is given the worker's domain, and memory that stays with the worker.
  using Task = std::function<void(int domain, std::vector<float>& scratch)>;

  explicit ThreadPool(const std::vector<Seat>& seats);

  // Runs `task` on every worker, and blocks until all have returned. Calls take turns.
  absl::Status RunOnAll(const Task& task);

 private:
  void Work(const Seat& seat, const std::stop_token& stop);

  std::mutex turn_;
  std::mutex mutex_;
  std::condition_variable_any started_;
  std::condition_variable ended_;
  const Task* task_ = nullptr;
  uint64_t round_ = 0;
  size_t running_ = 0;
  bool out_of_memory_ = false;
  std::vector<std::jthread> threads_;  // Last, so that they end before the rest is destroyed.
};

}  // namespace attnd::cpu
