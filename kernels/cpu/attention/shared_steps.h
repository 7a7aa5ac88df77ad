// Lets the items of a head pack its keys once between them.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/cpu/attention/kernel.h"
#include "kernels/cpu/attention/packed_steps.h"
#include "kernels/cpu/host/waiters.h"
#include "kernels/cpu/host/workspace.h"

namespace attnd::cpu {

// The steps of one head that its sequence sees. Thread-safe.
class HeadSteps {
 public:
  HeadSteps(const StepLayout& layout, KeyRange keys, char* memory);

  // Returns step `index` packed. While another worker is packing it, this one packs later steps.
  char* Await(int32_t index, const StepPacker& packer, const ItemRows& source);
  // The bytes of step `index` if it exists and is packed. Otherwise the result is empty.
  Ahead Peek(int32_t index) const;
  char* memory() const { return memory_; }

 private:
  enum class State : uint8_t { kEmpty, kPacking, kReady };

  const StepLayout layout_;
  const KeyRange keys_;
  const int32_t first_;
  char* const memory_;
  std::vector<std::atomic<State>> states_;
  Waiters waiters_;
};

// A head holds memory from its first item's start to its last one's end. Thread-safe.
class SharedSteps final : public PassState {
 public:
  // It takes at most half of the workspace's free memory, which leaves some for the calls that
  // overtake this one.
  SharedSteps(const StepLayout& layout, const Problem& problem, const Plan& plan,
              Workspace& workspace);

  // Null if the item has all of its head's rows or there is no room: it then packs for itself.
  HeadSteps* Open(const ItemRows& source);
  // Call once for each item that was opened.
  void Close(const WorkItem& item);

 private:
  struct Head {
    int32_t items = 0;       // The items that have not been closed.
    int32_t row_blocks = 0;  // The splits of one item count once, as they share no keys.
    std::unique_ptr<HeadSteps> steps;
  };

  const StepLayout layout_;
  std::unique_ptr<Buffer> buffer_;
  int64_t slot_bytes_ = 0;
  std::mutex mutex_;
  std::map<std::pair<int32_t, int32_t>, Head> heads_;  // By sequence and KV head.
  std::vector<char*> free_slots_;
};

}  // namespace attnd::cpu
