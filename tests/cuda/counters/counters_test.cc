// The L2 counters with a stand-in for CUPTI, and the part of the real one that needs no GPU.
#include "kernels/nvidia/counters/counters.h"

#include <cmath>

#include <gmock/gmock.h>

#include "tests/cuda/counters/fake_cupti.h"

namespace attnd::test {
namespace {

using cuda::L2Counters;
using std::chrono::seconds;
using testing::HasSubstr;

class Counters : public testing::Test {
 protected:
  Counters() { FakeGpus() = {}; }

  // "hit/missed" in sectors, or the error.
  std::string ReadAfter(seconds wait, L2Counters& counters) {
    now_ += wait;
    const absl::StatusOr<CacheCounts> counts = counters.Read(now_);
    if (!counts.ok()) return counts.status().ToString();
    return std::to_string(counts->hit_bytes / 32) + "/" + std::to_string(counts->miss_bytes / 32);
  }
  std::string Read(seconds wait = seconds(1)) { return ReadAfter(wait, counters_); }

  L2Counters::Clock::time_point now_;
  FakeGpu& gpu_ = FakeGpus()[0];
  L2Counters counters_{ATTND_FAKE_CUPTI, 0};
};

TEST_F(Counters, AreHeldFromTheFirstReadUntilTheEnd) {
  {
    L2Counters counters(ATTND_FAKE_CUPTI, 0);
    EXPECT_EQ(gpu_.claims, 0);
    EXPECT_EQ(ReadAfter(seconds(0), counters), "0/0");
    EXPECT_TRUE(gpu_.sampling);
  }
  EXPECT_FALSE(gpu_.sampling || gpu_.enabled);
}

TEST_F(Counters, SumWhatDramDidNotServeAsHits) {
  Read();
  gpu_.buffer = {{100, 10}, {50, 50}};
  EXPECT_EQ(Read(), "90/60");
  EXPECT_EQ(Read(), "90/60");
  gpu_.buffer = {{8e9, 3e9}};
  EXPECT_EQ(Read(), "5000000090/3000000060");
}

TEST_F(Counters, ACopyTakesNoHitsFromAnotherInterval) {
  Read();
  gpu_.buffer = {{100, 0}, {0, 5000}, {20, 5000}};
  EXPECT_EQ(Read(), "100/20");
}

TEST_F(Counters, SkipASampleWithoutAValue) {
  Read();
  gpu_.buffer = {{NAN, 1}, {1, NAN}, {7, 2}};
  EXPECT_EQ(Read(), "5/2");
}

TEST_F(Counters, TakeABacklogInOneRead) {
  Read();
  gpu_.buffer.assign(1024, {3, 1});
  EXPECT_EQ(Read(), "2048/1024");
}

TEST_F(Counters, WaitForAProfilerToLeave) {
  gpu_.claim = CUPTI_ERROR_HARDWARE_BUSY;
  EXPECT_THAT(Read(), HasSubstr("a profiler, DCGM or another server holds"));
  EXPECT_THAT(Read(L2Counters::kRetryInterval), HasSubstr("a profiler"));
  gpu_.claim = CUPTI_SUCCESS;
  EXPECT_THAT(Read(), HasSubstr("a profiler"));
  EXPECT_EQ(gpu_.claims, 2);
  EXPECT_EQ(Read(L2Counters::kRetryInterval), "0/0");
}

TEST_F(Counters, AskForPermissionOnce) {
  gpu_.claim = CUPTI_ERROR_INSUFFICIENT_PRIVILEGES;
  EXPECT_THAT(Read(), HasSubstr("need CAP_PERFMON"));
  EXPECT_THAT(Read(std::chrono::hours(24)), HasSubstr("need CAP_PERFMON"));
  EXPECT_EQ(gpu_.claims, 1);
  EXPECT_FALSE(gpu_.enabled);
}

TEST_F(Counters, StayWithAToolThatRunsTheProcess) {
  gpu_.claim = CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  EXPECT_THAT(Read(), HasSubstr("runs under a profiler or sanitizer"));
  EXPECT_THAT(Read(std::chrono::hours(24)), HasSubstr("runs under"));
  EXPECT_EQ(gpu_.claims, 1);
}

TEST_F(Counters, ReportAnOverflowAndGoOnFromTheirTotal) {
  Read();
  gpu_.buffer = {{10, 4}};
  Read();
  gpu_.overflowed = true;
  EXPECT_THAT(Read(std::chrono::hours(3)), HasSubstr("some are lost"));
  EXPECT_EQ(Read(), "6/4");
  gpu_.buffer = {{10, 4}};
  EXPECT_EQ(Read(), "12/8");
}

TEST_F(Counters, TellAnIdleGpuFromOneThatHasStoppedSampling) {
  Read();
  gpu_.buffer = {{0, 0}};
  EXPECT_EQ(Read(L2Counters::kLongestSilence), "0/0");
  EXPECT_THAT(Read(L2Counters::kLongestSilence), HasSubstr("stopped sampling"));
  EXPECT_FALSE(gpu_.enabled);
}

TEST_F(Counters, OfEachGpuAreApart) {
  L2Counters second(ATTND_FAKE_CUPTI, 1);
  FakeGpus()[1].claim = CUPTI_ERROR_HARDWARE_BUSY;
  EXPECT_EQ(Read(), "0/0");
  EXPECT_THAT(ReadAfter(seconds(0), second), HasSubstr("a profiler"));
  FakeGpus()[1].claim = CUPTI_SUCCESS;
  EXPECT_EQ(ReadAfter(L2Counters::kRetryInterval, second), "0/0");
  gpu_.buffer = {{10, 1}};
  FakeGpus()[1].buffer = {{10, 7}};
  EXPECT_EQ(Read(), "9/1");
  EXPECT_EQ(ReadAfter(seconds(0), second), "3/7");
}

TEST_F(Counters, SayWhatIsWrongWithTheLibrary) {
  L2Counters missing("libcupti.so.0", 0);
  EXPECT_THAT(ReadAfter(seconds(0), missing),
              testing::AllOf(HasSubstr("libcupti.so.0"), HasSubstr("ATTND_CUPTI_LIBRARY")));
  L2Counters other("libm.so.6", 0);
  EXPECT_THAT(ReadAfter(seconds(0), other), HasSubstr("has no cuptiProfilerInitialize"));
}

#ifdef ATTND_REAL_CUPTI
TEST(RealCupti, CanSampleEachKindOfGpuInOnePass) {
  const cuda::Cupti cupti = cuda::Cupti::Load(ATTND_REAL_CUPTI).value();
  for (const char* chip : {"GA100", "GA102", "AD102", "GH100", "GB100", "GB202"}) {
    EXPECT_EQ(cuda::SampleFormat::For(cupti, chip).status(), absl::OkStatus());
  }
  EXPECT_THAT(cuda::SampleFormat::For(cupti, "G80").status().ToString(),
              HasSubstr("cannot sample the L2 of a G80"));
}
#endif

}  // namespace
}  // namespace attnd::test
