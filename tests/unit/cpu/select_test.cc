// The parts of the CPU's Select whose cases depend on the number of workers or on the scores'
// order.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "kernels/cpu/select/select_plan.h"
#include "kernels/cpu/select/shortlist.h"
#include "tests/support/samples.h"

namespace attnd::cpu {
namespace {

// Scores are drawn from few values or from many, of either sign, and offered to three lists.
TEST(Shortlist, ChoosesAsAStableSortDoes) {
  std::mt19937 random(0);
  for (const int32_t count : {1, 7, 600, 2999, 5000}) {
    for (const uint32_t values : {1U, 5U, 1000U, 1U << 24}) {
      std::vector<float> scores(3000);
      for (float& score : scores)
        score = static_cast<float>(random() % values) - 0.3F * static_cast<float>(values);
      for (const float odd : {NAN, INFINITY, -NAN, -INFINITY, -0.0F, 0.0F, -1e-40F})
        scores[random() % 3000] = odd;
      std::array<Shortlist, 3> parts;
      for (Shortlist& part : parts) part.Reset(count);
      for (int32_t first = 0; first < 3000; first += 50) {
        parts[std::max(first / 500 - 3, 0)].Offer(first, std::span(scores).subspan(first, 50));
      }
      parts[1].Trim();
      parts[0].Offer(parts[1]);
      parts[0].Offer(parts[2]);

      std::vector<int32_t> expected(scores.size());
      std::iota(expected.begin(), expected.end(), 0);
      std::ranges::stable_sort(expected, std::greater(), [&](int32_t i) {
        return std::isnan(scores[i]) ? INFINITY : scores[i];
      });
      expected.resize(std::min(count, 3000));
      std::ranges::sort(expected);
      EXPECT_TRUE(std::ranges::equal(parts[0].Trim(), expected))
          << count << " of " << values << " values";
    }
  }
}

TEST(PlanSelect, SplitsOneQueryBetweenBlocksForEveryWorker) {
  Problem problem = test::MakeProblem(DType::kBF16, 128, {{1, 200'000}}, 4);
  problem.sequences[0].key_position = 48;
  for (const int32_t block : {0, 128, 70'000}) {
    const Plan plan = PlanSelect(problem, {16, block}, 48);
    EXPECT_GE(plan.size(), 48);
    EXPECT_EQ(plan.partials, plan.size());
    int32_t key = 0;
    for (const WorkItem& item : plan.domains.front()) {
      EXPECT_EQ(item.keys.begin, std::exchange(key, item.keys.end));
      EXPECT_GE(item.keys.size(), 0);
      EXPECT_TRUE(key == 200'000 || (48 + key) % std::max(block, 1) == 0) << key;
    }
    EXPECT_EQ(key, 200'000);
  }
}

}  // namespace
}  // namespace attnd::cpu
