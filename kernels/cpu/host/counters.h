// Counts the worker threads' cache traffic with perf_event_open.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/cpu/host/cache_events.h"
#include "kernels/cpu/host/host.h"

namespace attnd::cpu {

// A group of events, since it was opened on a thread.
struct Reading {
  uint64_t enabled_ns = 0;  // While the thread ran.
  uint64_t running_ns = 0;  // While the events also had the counters, which programs share.
  std::vector<uint64_t> counts;
};

// Turns one thread's readings into bytes.
class Tally {
 public:
  // What was counted since the last reading stands for all the time that the thread ran meanwhile.
  void Add(const Reading& reading, std::span<const CacheEvent> events);

  double hit_bytes() const { return hit_bytes_; }
  double miss_bytes() const { return miss_bytes_; }
  bool has_counted() const { return has_counted_; }
  // Whether the thread has run for too long without the counters to estimate what it did.
  bool starved() const { return starved_; }

 private:
  Reading last_;
  double hit_bytes_ = 0;
  double miss_bytes_ = 0;
  bool has_counted_ = false;
  bool starved_ = false;
};

// Thread-safe.
class Counters {
 public:
  // If `events` is an error, nothing is counted and Read gives that.
  Counters(const Host& host, absl::StatusOr<std::vector<CacheEvent>> events);
  ~Counters();

  // Each worker calls this once, before any Read. It counts what the thread does in user space.
  void CountThisThread(size_t slot);

  // As Device::ReadCounters.
  absl::StatusOr<std::vector<CacheCounts>> Read();

 private:
  class Thread;

  const absl::StatusOr<std::vector<CacheEvent>> events_;
  std::mutex mutex_;
  absl::Status refusal_;
  std::vector<std::unique_ptr<Thread>> threads_;  // By slot.
  std::vector<CacheCounts> counts_;               // As last given.
};

// The events of the host's processor, or why there are none.
absl::StatusOr<std::vector<CacheEvent>> EventsToCount(const Host& host,
                                                      const BackendOptions& options);

}  // namespace attnd::cpu
