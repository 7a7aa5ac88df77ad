#include "server/base/buffer_pool.h"

#include <algorithm>
#include <atomic>

#include <gtest/gtest.h>

#include "tests/support/process.h"

namespace attnd {
namespace {

constexpr int64_t kBufferBytes = 3 << 20;
constexpr std::chrono::hours kForEver(1);

std::unique_ptr<Buffer> NoPin(std::span<char> /*memory*/) { return nullptr; }

// It touches the memory as it ends, so that must still be mapped.
class CountedPin final : public Buffer {
 public:
  CountedPin(std::span<char> memory, std::atomic<int64_t>& total) : memory_(memory), total_(total) {
    total_ += std::ssize(memory_);
  }
  ~CountedPin() override {
    memory_.back() = 0;
    total_ -= std::ssize(memory_);
  }
  void* data() const override { return memory_.data(); }

 private:
  std::span<char> memory_;
  std::atomic<int64_t>& total_;
};

TEST(BufferPool, ReusesABufferAndClearsItForAResponse) {
  BufferPool pool(4 * kBufferBytes, kForEver, NoPin);
  BufferPool::Loan first = pool.Take(kBufferBytes);
  const char* const address = first.get();
  std::fill_n(first.get(), kBufferBytes, 'x');
  first.reset();
  const BufferPool::Loan second = pool.TakeZeros(kBufferBytes - 1);
  ASSERT_EQ(second.get(), address);
  EXPECT_EQ(std::count(address, address + kBufferBytes - 1, 0), kBufferBytes - 1);
  EXPECT_EQ(pool.held_bytes(), kBufferBytes);
  EXPECT_NE(pool.Take(kBufferBytes).get(), address);
}

TEST(BufferPool, KeepsNothingThatIsSmallOrPastItsLimit) {
  BufferPool pool(2 * kBufferBytes, kForEver, NoPin);
  EXPECT_NE(pool.Take(0), nullptr);
  EXPECT_NE(pool.Take(BufferPool::kLeastBytes - 1), nullptr);
  EXPECT_EQ(pool.held_bytes(), 0);
  std::vector<BufferPool::Loan> loans;
  for (int i = 0; i < 4; ++i) {
    char* const memory = loans.emplace_back(pool.TakeZeros(kBufferBytes)).get();
    EXPECT_EQ(std::count(memory, memory + kBufferBytes, 0), kBufferBytes);
    std::fill_n(memory, kBufferBytes, 'x');
  }
  loans.clear();
  EXPECT_EQ(pool.held_bytes(), 2 * kBufferBytes);
}

TEST(BufferPool, PinsItsBuffersAndFreesOnlyIdleOnes) {
  std::atomic<int64_t> pinned = 0;
  BufferPool pool(4 * kBufferBytes, std::chrono::milliseconds(4), [&](std::span<char> memory) {
    return std::make_unique<CountedPin>(memory, pinned);
  });
  std::array loans = {pool.Take(kBufferBytes), pool.Take(kBufferBytes)};
  for (int64_t left = 2; left >= 0; --left) {
    if (left < 2) loans[left].reset();
    EXPECT_TRUE(test::Eventually(
        [&] { return pool.held_bytes() == left * kBufferBytes && pinned == left * kBufferBytes; }));
  }
}

}  // namespace
}  // namespace attnd
