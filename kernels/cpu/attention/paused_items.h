// The work items that a call's workers were in the middle of when it gave up its turn.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/cpu/host/thread_pool.h"
#include "kernels/cpu/host/workspace.h"

namespace attnd::cpu {

// A kernel's state within an item, which points into its worker's scratch.
class ItemState {
 public:
  virtual ~ItemState() = default;
};

// The scratch stays with the item, so any worker can go on with it. Thread-safe.
class PausedItems {
 public:
  explicit PausedItems(Workspace& workspace) : workspace_(workspace) {}
  PausedItems(const PausedItems&) = delete;
  PausedItems& operator=(const PausedItems&) = delete;
  ~PausedItems() {
    for (const Entry& entry : entries_) workspace_.Count(-BytesOf(entry.scratch));
  }

  static int64_t BytesOf(const std::vector<float>& scratch) {
    return static_cast<int64_t>(scratch.capacity() * sizeof(float));
  }

  // Takes `state` and the worker's scratch, unless the workspace has no room for that.
  template <typename State>
  bool Keep(std::unique_ptr<State>& state, Worker& worker) {
    const std::lock_guard lock(mutex_);
    entries_.reserve(entries_.size() + 1);
    if (!workspace_.TryCount(BytesOf(worker.scratch()))) return false;
    entries_.push_back({std::move(state), std::exchange(worker.scratch(), {})});
    used_ = true;
    return true;
  }

  // Returns a paused item, whose scratch replaces the worker's, or null.
  template <typename State>
  std::unique_ptr<State> Resume(Worker& worker) {
    if (!used_) return nullptr;
    const std::lock_guard lock(mutex_);
    if (entries_.empty()) return nullptr;
    Entry entry = std::move(entries_.back());
    entries_.pop_back();
    workspace_.Count(-BytesOf(entry.scratch));
    worker.scratch() = std::move(entry.scratch);
    return std::unique_ptr<State>(static_cast<State*>(entry.state.release()));
  }

 private:
  struct Entry {
    std::unique_ptr<ItemState> state;
    std::vector<float> scratch;
  };

  Workspace& workspace_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::atomic<bool> used_ = false;  // Lets a call that never pauses skip the lock.
};

}  // namespace attnd::cpu
