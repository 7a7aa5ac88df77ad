#include <algorithm>
#include <map>
#include <queue>
#include <tuple>

#include <gtest/gtest.h>

#include "server/scheduler/attention/scheduler.h"
#include "tests/support/samples.h"

namespace attnd::scheduler {
namespace {

using test::Lengths;
using test::MakeProblem;

constexpr Tiling kDecodeTiling{.rows = 64,
                               .keys = 64,
                               .row_step = 64,
                               .fold_heads = true,
                               .split_keys = 128,
                               .items_per_worker = 2};

constexpr Tiling kPrefillTiling{
    .rows = 128, .keys = 128, .row_step = 128, .fold_heads = true, .split_keys = 256};

Topology Gpu() { return {"L2", {{132, 50 << 20}}}; }

// The parts of each block of rows, in their order.
auto PartsOf(const Plan& plan) {
  std::map<std::tuple<int32_t, int32_t, int32_t>, std::vector<WorkItem>> blocks;
  for (const auto& items : plan.domains) {
    for (const WorkItem& item : items) {
      blocks[{item.sequence, item.first_head, item.first_query}].push_back(item);
    }
  }
  for (auto& [rows, parts] : blocks) std::ranges::sort(parts, std::less(), &WorkItem::split);
  return blocks;
}

void ExpectPartsJoinUp(const Problem& problem, const Plan& plan, Phase phase) {
  std::vector<int> uses(plan.partials);
  int64_t rows = 0;
  for (const auto& [block, parts] : PartsOf(plan)) {
    const WorkItem& first = parts.front();
    const Sequence& sequence = problem.sequences[first.sequence];
    KeyRange left = Visibility(problem.rules).KeysOf(sequence, first.first_query, first.queries);
    rows += first.rows();
    for (int32_t index = 0; index < std::ssize(parts); ++index) {
      const WorkItem& part = parts[index];
      ASSERT_EQ(std::tuple(part.split, part.splits, part.first_partial, part.keys.begin),
                std::tuple(index, std::ssize(parts), first.first_partial, left.begin));
      left.begin = part.keys.end;
      if (part.splits == 1) continue;
      ASSERT_GT(part.keys.size(), 0);
      ASSERT_LE(part.rows(), plan.partial_rows);
      ++uses.at(part.first_partial + index);
    }
    ASSERT_EQ(left.size(), 0);
  }
  for (const Sequence& sequence : problem.sequences) {
    if (phase.Has(sequence)) rows -= sequence.queries * problem.q_heads;
  }
  EXPECT_EQ(rows, 0);
  EXPECT_TRUE(std::ranges::is_sorted(plan.merges, std::greater(), &WorkItem::splits));
  std::vector<WorkItem> merges = plan.merges;
  std::ranges::sort(merges, std::less(), &WorkItem::first_partial);
  int32_t merged = 0;
  for (const WorkItem& merge : merges) {
    EXPECT_EQ(merge.first_partial, merged);
    merged += merge.splits;
  }
  EXPECT_EQ(merged, plan.partials);
  EXPECT_EQ(std::ranges::count(uses, 1), plan.partials);
}

// The last worker's end over the mean, when each takes the next item as it comes free.
double Unevenness(const Plan& plan) {
  const int32_t workers = Gpu().workers() * plan.tiling.items_per_worker;
  std::priority_queue ends(std::greater<>{}, std::vector<int64_t>(workers));
  int64_t last = 0;
  int64_t total = 0;
  for (const WorkItem& item : plan.domains.front()) {
    const int64_t end = ends.top() + CostOf(item, plan.tiling);
    ends.pop();
    ends.push(end);
    last = std::max(last, end);
    total += CostOf(item, plan.tiling);
  }
  return static_cast<double>(last) * workers / static_cast<double>(total);
}

TEST(KeyParts, JoinUpInRandomBatches) {
  std::mt19937 random(3);
  int cut = 0;
  for (int round = 0; round < 150; ++round) {
    Lengths lengths(1 + random() % 5);
    for (auto& [queries, keys] : lengths) {
      queries = static_cast<int32_t>(random() % (round % 4 == 1 ? 300 : 11));
      keys = static_cast<int32_t>(random() % (1 << random() % 16));
    }
    Problem problem = MakeProblem(DType::kF16, 8, lengths, round % 2 == 0 ? 6 : 80, 2);
    problem.rules.causal = true;
    if (round % 5 == 0) problem.rules.window_left = random() % 3000;
    problem.batch_invariant = round % 3 == 0;
    for (const Topology& topology : {Gpu(), Topology{"L3", {{1, 0}, {5, 1 << 20}}}}) {
      for (const Phase phase : {Phase::All(), Phase::Decode(), Phase::Prefill()}) {
        const Plan plan =
            MakePlan(problem, topology, kDecodeTiling, kMappings[round / 3 % 5], phase);
        ExpectPartsJoinUp(problem, plan, phase);
        cut += plan.partials > 0 ? 1 : 0;
      }
    }
  }
  EXPECT_GT(cut, 200);
}

TEST(KeyParts, EvenOutTheWorkers) {
  Lengths skewed(63, {1, 512});
  skewed.emplace_back(1, 1 << 17);
  std::vector<Lengths> batches = {skewed, {{1, 1 << 17}}};
  for (int batch = 8; batch < 100; ++batch) batches.emplace_back(batch, std::pair{1, 4096});
  for (const Lengths& lengths : batches) {
    const Problem problem = MakeProblem(DType::kBF16, 128, lengths, 32, 8);
    EXPECT_LT(Unevenness(MakePlan(problem, Gpu(), kDecodeTiling, Mapping::kAuto)), 1.2)
        << lengths.size();
  }
}

TEST(KeyParts, EvenOutTheWorkersAtAnyNumberOfQueries) {
  for (int32_t queries = 9; queries < 5000; queries += queries / 5) {
    for (const int32_t kv_heads : {1, 8}) {
      Problem problem =
          MakeProblem(DType::kBF16, 128, {{queries, 1 << 17}}, 4 * kv_heads, kv_heads);
      problem.rules.causal = true;
      const Plan plan = MakePlan(problem, Gpu(), kPrefillTiling, Mapping::kAuto);
      ExpectPartsJoinUp(problem, plan, Phase::All());
      EXPECT_LT(Unevenness(plan), 1.12) << queries << " queries, " << kv_heads << " heads";
      EXPECT_LE(plan.partials, 3 * Gpu().workers());
    }
  }
}

TEST(KeyParts, AreNotMadeWhereTheMergeCostsMore) {
  for (const Lengths& lengths :
       {Lengths(4, {1024, 1024}), Lengths(200, {40, 40}), Lengths(1, {9, 400})}) {
    Problem problem = MakeProblem(DType::kBF16, 128, lengths, 32, 8);
    problem.rules.causal = true;
    EXPECT_EQ(MakePlan(problem, Gpu(), kPrefillTiling, Mapping::kAuto).partials, 0);
  }
}

TEST(KeyParts, StaySmallBesideTheKeysWhenInvariant) {
  for (const int32_t queries : {9, 32, 33, 64}) {
    Problem problem = MakeProblem(DType::kBF16, 128, {{queries, 1 << 17}}, 4, 1);
    problem.batch_invariant = true;
    EXPECT_EQ(MakePlan(problem, Gpu(), kPrefillTiling, Mapping::kAuto).partials,
              queries <= 32 ? 32 : 0);
  }
}

TEST(MixedBatch, SpreadsItsDecodesAmongItsPrefills) {
  Lengths lengths(200, {1, 4096});
  lengths.emplace_back(8192, 8192);
  const Problem problem = MakeProblem(DType::kBF16, 128, lengths, 32, 8);
  const std::vector<WorkItem> items =
      MakePlan(problem, Gpu(), kPrefillTiling, Mapping::kAuto).domains[0];
  const auto decodes = [](const WorkItem& item) { return item.queries == 1; };
  EXPECT_NEAR(std::count_if(items.begin(), items.begin() + std::ssize(items) / 2, decodes), 800,
              80);
}

TEST(KeyParts, AreNotMadeWhereWholeItemsFit) {
  const Problem problem = MakeProblem(DType::kBF16, 128, Lengths(64, {1, 4096}), 32, 8);
  EXPECT_EQ(MakePlan(problem, Gpu(), kDecodeTiling, Mapping::kAuto).partials, 0);
}

TEST(KeyParts, IgnoreTheBatchWhenInvariant) {
  const auto ends = [](const Lengths& lengths) {
    Problem problem = MakeProblem(DType::kBF16, 64, lengths, 7, 1);
    problem.batch_invariant = true;
    auto blocks = PartsOf(MakePlan(problem, Gpu(), kDecodeTiling, Mapping::kAuto));
    std::vector<int32_t> keys;
    for (const WorkItem& part : blocks[{0, 0, 0}]) keys.push_back(part.keys.end);
    return keys;
  };
  EXPECT_GT(ends({{1, 19802}}).size(), 1);
  EXPECT_EQ(ends({{1, 19802}}), ends({{1, 19802}, {9, 300}, {2, 900000}}));
}

TEST(SplitK, KeysAreSharedOnlyInThePlanOfTheirSequences) {
  Problem problem = MakeProblem(DType::kBF16, 128, {{1, 4096}, {1, 4096}, {6, 4096}});
  problem.shared = {{0, 2048, {0, 1}}};
  Tiling tiling = kDecodeTiling;
  tiling.shares_keys = true;
  EXPECT_FALSE(MakePlan(problem, Gpu(), tiling, Mapping::kAuto, Phase::Decode(4)).members.empty());
  const Plan others = MakePlan(problem, Gpu(), tiling, Mapping::kAuto, Phase::Prefill(4));
  EXPECT_TRUE(others.members.empty());
  ExpectPartsJoinUp(problem, others, Phase::Prefill(4));
}

TEST(SplitK, InvariantPartialsAreSmallerThanTheLatentCache) {
  Problem problem{.q_heads = 128, .key_dim = 576, .value_dim = 512, .batch_invariant = true};
  problem.Append(8, 65536);
  const Plan plan = MakePlan(problem, Gpu(), kDecodeTiling, Mapping::kAuto, Phase::Decode());
  ExpectPartsJoinUp(problem, plan, Phase::Decode());
  EXPECT_LT(int64_t{plan.partials} * plan.partial_rows * 512 * 4, 65536 * 576 * 2 / 4);
}

}  // namespace
}  // namespace attnd::scheduler
