#include "server/base/buffer_pool.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

#include <sys/mman.h>

namespace attnd {
namespace {

constexpr size_t kHugePage = 2 << 20;
// Each loan looks at them all.
constexpr size_t kMostBlocks = 256;

// For the whole ones that lie within `memory`.
void AskForHugePages(std::span<char> memory) {
  void* start = memory.data();
  size_t size = memory.size();
  if (std::align(kHugePage, kHugePage, start, size) == nullptr) return;
  madvise(start, size / kHugePage * kHugePage, MADV_HUGEPAGE);
}

// glibc never reuses memory of this size, so every page of it will fault.
BufferPool::Loan FromMalloc(void* memory, int64_t bytes) {
  constexpr int64_t kAlwaysFresh = 32 << 20;
  if (memory != nullptr && bytes >= kAlwaysFresh) {
    AskForHugePages(std::span(static_cast<char*>(memory), bytes));
  }
  return BufferPool::Loan(static_cast<char*>(memory));
}

// Four sizes to each power of two, so that calls of nearly one size share buffers.
int64_t SizeClass(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 4);
  return (bytes + step - 1) / step * step;
}

}  // namespace

// The slack that aligns it is never touched, and no huge page reaches past its end.
BufferPool::Block::Block(int64_t bytes) {
  const auto size = static_cast<size_t>(bytes);
  const size_t slack = size >= kHugePage ? kHugePage - 1 : 0;
  void* const start =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return;
  mapping = {static_cast<char*>(start), size + slack};
  memory = mapping.subspan(-reinterpret_cast<uintptr_t>(start) & slack, size);
  AskForHugePages(memory);
}

BufferPool::Block::~Block() {
  pinned.reset();
  if (!mapping.empty()) munmap(mapping.data(), mapping.size());
}

BufferPool::BufferPool(int64_t limit_bytes, Clock::duration idle_limit, Pin pin)
    : limit_(limit_bytes),
      idle_limit_(idle_limit),
      pin_(std::move(pin)),
      thread_([this](const std::stop_token& closing) { Maintain(closing); }) {}

void BufferPool::GiveBack::operator()(char* memory) const {
  if (pool == nullptr) return std::free(memory);
  const std::lock_guard lock(pool->mutex_);
  block->lent = false;
  block->returned = Clock::now();
}

BufferPool::Loan BufferPool::Take(int64_t bytes) {
  if (Loan loan = Lend(bytes)) return loan;
  return FromMalloc(std::malloc(std::max<int64_t>(bytes, 1)), bytes);
}

BufferPool::Loan BufferPool::TakeZeros(int64_t bytes) {
  Loan loan = Lend(bytes);
  if (loan == nullptr) return FromMalloc(std::calloc(std::max<int64_t>(bytes, 1), 1), bytes);
  std::memset(loan.get(), 0, bytes);
  return loan;
}

// Of the smallest buffers that fit it takes the oldest, so that spare ones fall idle. A much larger
// one is left alone for the same reason.
BufferPool::Loan BufferPool::Lend(int64_t bytes) {
  if (bytes < kLeastBytes) return nullptr;
  const int64_t size = SizeClass(bytes);
  const std::lock_guard lock(mutex_);
  Block* best = nullptr;
  for (Block& block : blocks_) {
    const int64_t has = std::ssize(block.memory);
    if (block.lent || has < size || has > 2 * size) continue;
    if (best == nullptr || has < std::ssize(best->memory)) best = &block;
  }
  if (best == nullptr) {
    if (held_ + size > limit_ || blocks_.size() == kMostBlocks) return nullptr;
    best = &blocks_.emplace_back(size);
    if (best->memory.empty()) {
      blocks_.pop_back();
      return nullptr;
    }
    held_ += size;
    grown_.notify_one();
  }
  best->lent = true;
  return {best->memory.data(), {this, best}};
}

int64_t BufferPool::held_bytes() const {
  const std::lock_guard lock(mutex_);
  return held_;
}

// A buffer is pinned while its first loan fills it. A copy that comes sooner is staged.
void BufferPool::Maintain(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  const auto has_new = [this] { return !blocks_.empty() && !blocks_.back().offered; };
  while (grown_.wait(lock, closing, [this] { return !blocks_.empty(); }) &&
         !closing.stop_requested()) {
    if (grown_.wait_for(lock, closing, idle_limit_ / 4, has_new)) {
      Block& block = *std::ranges::find(blocks_, false, &Block::offered);
      block.offered = true;
      lock.unlock();
      block.pinned = pin_(block.memory);
      lock.lock();
    }
    std::list<Block> idle;
    int64_t idle_bytes = 0;
    const Clock::time_point cutoff = Clock::now() - idle_limit_;
    for (auto next = blocks_.begin(); next != blocks_.end();) {
      const auto block = next++;
      if (block->lent || block->returned > cutoff) continue;
      idle_bytes += std::ssize(block->memory);
      idle.splice(idle.end(), blocks_, block);
    }
    lock.unlock();
    idle.clear();
    lock.lock();
    held_ -= idle_bytes;
  }
}

}  // namespace attnd
