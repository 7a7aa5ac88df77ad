// Memory for requests and responses. Faulting in fresh pages takes longer than the transfer that
// fills them, so large buffers are used again.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "kernels/api/memory_manager.h"

namespace attnd {

// What is lent and what is kept together stay within the limit. A buffer that is small, or finds no
// room, comes from malloc instead. A thread of the pool's pins new buffers and frees idle ones,
// since both may wait for a device. It must outlive its loans. Thread-safe, and nothing blocks.
class BufferPool {
  struct Block;

 public:
  using Clock = std::chrono::steady_clock;
  // As MemoryManager::Pin.
  using Pin = std::function<std::unique_ptr<Buffer>(std::span<char>)>;

  struct GiveBack {
    BufferPool* pool;  // Null for malloc's memory.
    Block* block;
    void operator()(char* memory) const;
  };
  // Aligned to 16 bytes. Null when the host is out of memory.
  using Loan = std::unique_ptr<char, GiveBack>;

  static constexpr int64_t kLeastBytes = 128 << 10;

  // A buffer that has not been used for `idle_limit` is freed.
  BufferPool(int64_t limit_bytes, Clock::duration idle_limit, Pin pin);

  // It may hold another caller's bytes, so all of it must be written before any is read.
  Loan Take(int64_t bytes);
  Loan TakeZeros(int64_t bytes);

  // Lent or kept.
  int64_t held_bytes() const;

 private:
  struct Block {
    explicit Block(int64_t bytes);
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;
    ~Block();

    std::span<char> mapping;
    std::span<char> memory;  // Empty if it could not be mapped.
    // Only the pool's thread uses these two.
    std::unique_ptr<Buffer> pinned;
    bool offered = false;  // To be pinned.
    bool lent = false;
    Clock::time_point returned;
  };

  // Null if the pool has nothing for that size.
  Loan Lend(int64_t bytes);
  void Maintain(const std::stop_token& closing);

  const int64_t limit_;
  const Clock::duration idle_limit_;
  const Pin pin_;
  mutable std::mutex mutex_;
  std::condition_variable_any grown_;
  std::list<Block> blocks_;  // Oldest first.
  int64_t held_ = 0;
  std::jthread thread_;  // Last, so that it ends before the rest is destroyed.
};

}  // namespace attnd
