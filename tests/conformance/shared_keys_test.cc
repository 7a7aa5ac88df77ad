// Decoding sequences that hold the same pages.
#include "server/scheduler/attention/shared_keys.h"

#include <numeric>

#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

class Forks : public Conformance {};
INSTANTIATE_TEST_SUITE_P(On, Forks, testing::ValuesIn(KernelTargets()),
                         testing::PrintToStringParamName());

// All but the last share 528 keys, and the first three share 576 more. The fourth has no others.
Problem Family(int32_t size, int32_t heads, int32_t kv_heads, int32_t page_size) {
  Lengths lengths = {{1, 1110}, {2, 1400}, {1, 1105}, {1, 528}};
  for (int32_t i = 4; i < size; ++i) lengths.emplace_back(1 + i % 4, 540 + i * 7 % 90);
  Problem problem = MakeProblem(DType::kBF16, 64, lengths, heads, kv_heads);
  problem.rules.causal = true;
  problem.page_size = page_size;
  std::vector<int32_t> most(size - 1);
  std::iota(most.begin(), most.end(), 0);
  problem.shared = {{0, 528, most}, {528, 1104, {0, 1, 2}}};
  return problem;
}

TEST_P(Forks, MatchTheReference) {
  for (const int32_t variant : {0, 1, 2, 3}) {
    Problem problem = variant == 0 ? Family(40, 8, 2, 16)
                                   : Family(7, variant == 3 ? 40 : 3, 1, 1 + 47 * (variant % 2));
    if (variant == 1) reference::UsePages(problem, 48, DType::kFp8);
    if (variant == 2) {
      problem.softcap = 4;
      problem.sinks = {0, 7, -1};
      problem.sequences[1].mask_keys = 250;
    }
    if (!Supports(problem)) continue;
    SCOPED_TRACE(variant);
    Sample sample(problem, variant);
    Run(sample, scheduler::kMappings[variant]);
    EXPECT_OK(reference::Compare(sample));
  }
}

TEST_P(Forks, ShareScalesWithTheirPages) {
  Problem problem = Family(6, 2, 2, 16);
  reference::UsePages(problem, 16, DType::kFp8, Scaling::kByToken);
  ExpectStepMatches(problem, 0, 2);
}

TEST(SharedKeys, AreFoundFromThePages) {
  for (const int32_t page_size : {1, 16, 48}) {
    Sample sample(Family(9, 1, 1, page_size), 0);
    const Tensors tensors = sample.PrepareRun();
    Problem& problem = sample.problem;
    const auto find = [&] { return scheduler::FindSharedKeys(problem, *tensors.pages); };
    EXPECT_EQ(find(), problem.shared);
    problem.rules.window_left = 500;
    EXPECT_TRUE(find().empty());
    problem.rules.window_left.reset();
    problem.batch_invariant = true;
    EXPECT_TRUE(find().empty());
  }
}

TEST(SharedKeys, AreReadOnceAndFillEveryPlace) {
  const Problem problem = Family(12, 4, 2, 16);
  const Tiling tiling{.rows = 64,
                      .keys = 64,
                      .row_step = 64,
                      .fold_heads = true,
                      .split_keys = 128,
                      .shares_keys = true};
  const Plan plan =
      scheduler::MakePlan(problem, {"L2", {{132, 0}}}, tiling, scheduler::Mapping::kAuto);
  int64_t keys = 0;
  std::vector<int> rows(plan.partials);
  for (const WorkItem& item : plan.domains.front()) {
    keys += item.keys.size();
    if (item.first_member < 0 && item.splits > 1)
      rows.at(item.first_partial + item.split) += item.rows();
    for (int32_t i = 0; item.first_member >= 0 && i < item.queries; ++i) {
      rows.at(plan.members.at(item.first_member + i).partial) += item.heads;
    }
  }
  EXPECT_EQ(keys, 2 * (problem.key_rows() - 10 * 528 - 2 * 576));
  for (const WorkItem& merge : plan.merges) {
    for (int32_t part = 0; part < merge.splits; ++part) {
      EXPECT_EQ(std::exchange(rows.at(merge.first_partial + part), 0), merge.rows());
    }
  }
  EXPECT_EQ(std::ranges::count(rows, 0), plan.partials);
}

}  // namespace
}  // namespace attnd::test
