#include "server/engine/planning/route.h"

#include <gtest/gtest.h>

namespace attnd::engine {
namespace {

using scheduler::Phase;

class Routes : public testing::Test {
 protected:
  const CheckedKernel decode_{};
  const CheckedKernel prefill_{};
};

TEST_F(Routes, DivideABatchAtTheCrossover) {
  const Route route{.kernels = {&decode_, &prefill_}, .crossover = {.queries = 16}};
  EXPECT_EQ(route.Runs(0), Phase::Decode(16));
  EXPECT_EQ(route.Runs(1), Phase::Prefill(16));
}

TEST_F(Routes, RunAMixedBatchInOnePassWhereTheKernelAllows) {
  for (const Route& route : {Route{.kernels = {&decode_, &prefill_}, .crossover = {.mixes = true}},
                             Route{.kernels = {&prefill_, &prefill_}}}) {
    EXPECT_EQ(route.Runs(0), std::nullopt);
    EXPECT_EQ(route.Runs(1), Phase::All());
  }
}

TEST_F(Routes, LeaveDecodeAloneToItsKernel) {
  const Route route{.kernels = {&decode_, nullptr}, .crossover = {.mixes = true}};
  EXPECT_EQ(route.Runs(0), Phase::Decode());
  EXPECT_EQ(route.Runs(1), std::nullopt);
}

TEST_F(Routes, JoinOnlyAtOneCrossoverAndMixOnlyIfBothMay) {
  const Route decoding{.kernels = {&decode_, nullptr}};
  Route prefilling{.kernels = {nullptr, &prefill_}, .crossover = {.mixes = true}};
  EXPECT_TRUE(decoding.AgreesWith(prefilling));
  EXPECT_EQ(decoding.UnitedWith(prefilling).Runs(0), Phase::Decode());
  prefilling.crossover.queries = 4;
  EXPECT_FALSE(decoding.AgreesWith(prefilling));
}

// The released tuner stored 0 for prefill kernels, which could not split then.
TEST(TunedSetting, LeavesThePrefillsSplitsToTheScheduler) {
  const Setting setting{.tile_rows = 128, .split_keys = 0};
  const Tiling tiling{.split_keys = 256};
  EXPECT_EQ(setting.Adjust(tiling, Phase::Prefill()).split_keys, 256);
  EXPECT_EQ(setting.Adjust(tiling, Phase::Decode()).split_keys, 0);
}

TEST(TunedSetting, KeepsItsClassWhereverTheScalesAreButNotForListsOrABias) {
  Problem problem{.dtype = DType::kBF16, .page_size = 16, .quantized = DType::kFp8};
  problem.Append(1, 1024);
  const std::string stored = "decode bf16/fp8 d=1/1 heads~1 rows~1 keys~1024 paged";
  EXPECT_EQ(ClassOf(problem, Phase::Decode()), stored);
  problem.scaling = Scaling::kByToken;
  EXPECT_EQ(ClassOf(problem, Phase::Decode()), stored);
  problem.lists.emplace();
  EXPECT_NE(ClassOf(problem, Phase::Decode()), stored);
  problem.lists.reset();
  problem.bias.emplace();
  EXPECT_NE(ClassOf(problem, Phase::Decode()), stored);
}

}  // namespace
}  // namespace attnd::engine
