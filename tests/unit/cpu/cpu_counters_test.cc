// Few machines that run these have cache counters, so the kernel's own events stand in for them.
#include <thread>

#include <gtest/gtest.h>
#include <linux/perf_event.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cpu/host/counters.h"
#include "tests/support/samples.h"

namespace attnd::cpu {
namespace {

std::pair<double, double> BytesOf(const Tally& tally) {
  return {tally.hit_bytes(), tally.miss_bytes()};
}

std::pair<double, double> BytesOf(Processor processor, std::vector<uint64_t> counts) {
  Tally tally;
  tally.Add({1, 1, std::move(counts)}, CacheEventsOf(processor));
  return BytesOf(tally);
}

TEST(CacheEvents, BecomeBytesOfEachProcessorsLines) {
  // Of 40 refills, 7 and 3 were counted twice.
  EXPECT_EQ(BytesOf(Processor::kA64fx, {100, 40, 7, 3}), std::pair(70.0 * 256, 30.0 * 256));
  EXPECT_EQ(BytesOf(Processor::kIntel, {100, 40}), std::pair(60.0 * 64, 40.0 * 64));
  EXPECT_EQ(BytesOf(Processor::kZen3OrLater, {100, 40, 7, 3}), std::pair(107.0 * 64, 43.0 * 64));
}

TEST(Tally, ScalesEachIntervalByItsOwnShareOfTheCounters) {
  const std::vector<CacheEvent> events = {{0, 0, 1, 2}};
  Tally tally;
  tally.Add({100, 25, {10}}, events);
  EXPECT_EQ(BytesOf(tally), std::pair(40.0, 80.0));
  tally.Add({200, 125, {11}}, events);  // Scaling the totals would now give 17.6.
  EXPECT_EQ(tally.hit_bytes(), 41);
  tally.Add({300, 125, {11}}, events);
  tally.Add({400, 175, {13}}, events);
  EXPECT_EQ(tally.hit_bytes(), 49);
  EXPECT_FALSE(tally.starved());

  tally.Add({5'000'000'000, 175, {13}}, events);
  EXPECT_TRUE(tally.starved());
  tally.Add({5'000'000'010, 185, {14}}, events);
  EXPECT_FALSE(tally.starved());
  EXPECT_EQ(tally.hit_bytes(), 50);
}

Host TwoDomains() {
  return {.topology = {"L3", {{2}, {1}}}, .slots = {{.domain = 0}, {.domain = 1}, {.domain = 0}}};
}

void FaultPagesIn(size_t pages) {
  const size_t bytes = pages * getpagesize();
  void* memory = mmap(nullptr, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, bytes, MADV_NOHUGEPAGE);
  for (size_t at = 0; at < bytes; at += getpagesize()) static_cast<volatile char*>(memory)[at] = 1;
  munmap(memory, bytes);
}

// Starts a thread for each slot, which faults in so many pages.
absl::StatusOr<std::vector<CacheCounts>> CountFaults(const std::vector<CacheEvent>& events,
                                                     const std::vector<size_t>& pages) {
  Counters counters(TwoDomains(), events);
  for (size_t slot = 0; slot < pages.size(); ++slot) {
    std::jthread([&] {
      counters.CountThisThread(slot);
      FaultPagesIn(pages[slot]);
    }).join();
  }
  FaultPagesIn(2000);  // Not a worker's.
  return counters.Read();
}

class PerfEvents : public testing::Test {
 protected:
  void SetUp() override {
    idle_ = CountFaults(faults_, {1, 1, 1});
    if (absl::IsPermissionDenied(idle_.status()) || absl::IsUnimplemented(idle_.status())) {
      GTEST_SKIP() << idle_.status();
    }
    ASSERT_OK(idle_.status());
  }

  // A fault is 2 bytes of hits and 1 of misses.
  const std::vector<CacheEvent> faults_ = {{PERF_TYPE_SOFTWARE, PERF_COUNT_SW_PAGE_FAULTS, 3, 0},
                                           {PERF_TYPE_SOFTWARE, PERF_COUNT_SW_PAGE_FAULTS, -1, 1}};
  absl::StatusOr<std::vector<CacheCounts>> idle_;
};

TEST_F(PerfEvents, CountEachDomainsOwnWorkers) {
  const std::vector<CacheCounts> counts = CountFaults(faults_, {3000, 10'000, 4000}).value();
  // A worker's first traffic is 1,024 small pages, or a few faults with huge ones.
  for (const auto& [domain, least, workers] : {std::tuple(0, 7000, 2), std::tuple(1, 10'000, 1)}) {
    EXPECT_GE(counts[domain].miss_bytes, least);
    EXPECT_LE(counts[domain].miss_bytes, least + workers * 1200);
    EXPECT_EQ(counts[domain].hit_bytes, 2 * counts[domain].miss_bytes);
  }
}

TEST_F(PerfEvents, NeverFall) {
  Counters counters(
      {.topology = {"L3", {{1}}}, .slots = {{}}},
      std::vector<CacheEvent>{{PERF_TYPE_SOFTWARE, PERF_COUNT_SW_TASK_CLOCK, 1, 0},
                              {PERF_TYPE_SOFTWARE, PERF_COUNT_SW_PAGE_FAULTS, -1'000'000, 0}});
  counters.CountThisThread(0);
  const uint64_t before = counters.Read().value()[0].hit_bytes;
  FaultPagesIn(2000);
  EXPECT_EQ(counters.Read().value()[0].hit_bytes, before);
}

TEST_F(PerfEvents, ThatStayAtZeroAreNotHardware) {
  const absl::Status status =
      CountFaults({{PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, 1, 1}}, {1, 1, 1}).status();
  EXPECT_NE(status.message().find("stay at zero"), std::string::npos) << status;
}

TEST_F(PerfEvents, ThatDoNotExistSayWhy) {
  const absl::Status status =
      CountFaults({faults_[0], {PERF_TYPE_SOFTWARE, 999}}, {1, 1, 1}).status();
  EXPECT_TRUE(absl::IsUnimplemented(status));
  EXPECT_NE(status.message().find("no cache counters"), std::string::npos) << status;
}

TEST(CacheEvents, AreNotCountedWhenOffOrUnknown) {
  const Host intel{.processor = Processor::kIntel};
  EXPECT_OK(EventsToCount(intel, {}).status());
  EXPECT_EQ(Counters(intel, EventsToCount(intel, {.hardware_counters = false})).Read().status(),
            CountersAreOff());
  EXPECT_TRUE(absl::IsUnimplemented(EventsToCount({}, {}).status()));
}

}  // namespace
}  // namespace attnd::cpu
