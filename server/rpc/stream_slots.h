// Bounds how many streams of one kind are open.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace attnd::rpc {

// Thread-safe. It must outlive its slots.
class StreamSlots {
 public:
  using Slot = std::unique_ptr<StreamSlots, void (*)(StreamSlots*)>;

  explicit StreamSlots(int64_t count) : free_(count) {}

  static Slot None() {
    return {nullptr, [](StreamSlots* slots) { ++slots->free_; }};
  }

  // Null if none is free.
  Slot Take() {
    Slot slot = None();
    int64_t free = free_;
    while (free > 0 && !free_.compare_exchange_weak(free, free - 1)) {
    }
    if (free > 0) slot.reset(this);
    return slot;
  }

 private:
  std::atomic<int64_t> free_;
};

}  // namespace attnd::rpc
