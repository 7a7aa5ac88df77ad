#include "server/scheduler/attention/scheduler.h"

#include <algorithm>
#include <set>

#include <gtest/gtest.h>

#include "server/scheduler/models/cache_model.h"
#include "server/scheduler/models/explain.h"
#include "server/scheduler/models/presets.h"
#include "server/scheduler/models/tile_cache.h"
#include "tests/support/samples.h"

namespace attnd::scheduler {
namespace {

using test::MakeProblem;

constexpr int64_t kAllReads = int64_t{1} << 40;
constexpr Tiling kTiling{.rows = 128, .keys = 64, .row_step = 128};

Topology Domains(int count, int32_t workers = 4, int64_t cache_bytes = 4 << 20) {
  return {"XCD", std::vector(count, CacheDomain{workers, cache_bytes})};
}

void ExpectEveryRowOnce(const Problem& problem, const Plan& plan) {
  const Visibility visibility(problem.rules);
  std::vector<int> runs(problem.query_rows() * problem.q_heads);
  for (const auto& items : plan.domains) {
    for (const WorkItem& item : items) {
      ASSERT_LE(item.rows(), plan.tiling.rows);
      const Sequence& sequence = problem.sequences[item.sequence];
      for (int32_t row = 0; row < item.rows(); ++row) {
        ASSERT_EQ(item.HeadOf(row) / problem.group_size(), item.kv_head);
        const KeyRange keys = visibility.KeysOf(sequence, item.QueryOf(row));
        ASSERT_EQ(keys.Within(item.keys).size(), keys.size());
        ++runs.at((sequence.query_row + item.QueryOf(row)) * problem.q_heads + item.HeadOf(row));
      }
    }
  }
  EXPECT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
  EXPECT_EQ(plan.size(), CountItems(problem, plan.tiling));
}

std::vector<int32_t> HeadOrder(const std::vector<WorkItem>& items) {
  std::vector<int32_t> heads(items.size());
  std::ranges::transform(items, heads.begin(), &WorkItem::first_head);
  return heads;
}

TEST(Scheduler, EveryItemRunsOnceForAnyHeadsAndDomains) {
  for (int32_t heads = 1; heads <= 65; ++heads) {
    Problem problem = MakeProblem(DType::kF16, 8, {{300, 300}, {0, 5}, {4, 0}}, heads, heads);
    problem.rules.causal = heads % 2 == 0;
    for (const int domains : {1, 2, 4, 6, 8}) {
      for (const Mapping mapping : kMappings) {
        ExpectEveryRowOnce(problem, MakePlan(problem, Domains(domains), kTiling, mapping));
      }
    }
  }
}

TEST(Scheduler, RandomBatchesAreCoveredAndBalanced) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    const Problem problem = test::RandomProblem(DType::kF16, 8, 8, true, random);
    const Tiling tiling{
        .rows = round % 3 == 0 ? 2 : 48, .keys = 16, .row_step = 2, .fold_heads = round % 2 == 0};
    const Topology topology{"L3", {{1, 1 << 12}, {3, 1 << 12}, {2, 0}}};
    for (const Mapping mapping : kMappings) {
      const Plan plan = MakePlan(problem, topology, tiling, mapping);
      ExpectEveryRowOnce(problem, plan);
      std::vector<int64_t> costs;
      int64_t largest = 0;
      for (const auto& items : plan.domains) {
        costs.push_back(0);
        for (const WorkItem& item : items) {
          costs.back() += CostOf(item, tiling);
          largest = std::max(largest, CostOf(item, tiling));
        }
      }
      const int64_t total = costs[0] + costs[1] + costs[2];
      for (size_t i = 0; i < costs.size(); ++i) {
        EXPECT_LE(costs[i], total * topology.domains[i].workers / 6 + largest);
      }
    }
  }
}

TEST(Scheduler, MappingsHaveTheirOrders) {
  const Problem problem = MakeProblem(DType::kF16, 8, {{256, 256}}, 4, 4);
  const auto second_domain = [&](Mapping mapping) {
    return HeadOrder(MakePlan(problem, Domains(2), kTiling, mapping).domains[1]);
  };
  EXPECT_EQ(second_domain(Mapping::kBlockFirst), (std::vector{1, 3, 1, 3}));
  EXPECT_EQ(second_domain(Mapping::kSwizzledBlockFirst), (std::vector{2, 3, 2, 3}));
  EXPECT_EQ(second_domain(Mapping::kHeadFirst), (std::vector{0, 1, 2, 3}));
  EXPECT_EQ(second_domain(Mapping::kSwizzledHeadFirst), (std::vector{2, 2, 3, 3}));
}

TEST(Scheduler, AutoRunsTheLongestFirstAmongHeadsThatFit) {
  Problem problem = MakeProblem(DType::kF16, 8, {{256, 256}}, 5, 5);
  problem.rules.causal = true;
  const int64_t head_bytes = 256 * BytesPerKey(problem);
  const Plan plan = MakePlan(problem, Domains(1, 4, 6 * head_bytes), kTiling, Mapping::kAuto);
  EXPECT_EQ(HeadOrder(plan.domains[0]), (std::vector{0, 0, 1, 2, 1, 2, 3, 4, 3, 4}));
  EXPECT_EQ(plan.domains[0][0].first_query, 128);
}

TEST(Scheduler, OneHeadIsSplitOverAllDomains) {
  const Problem problem = MakeProblem(DType::kF16, 8, {{2048, 2048}});
  for (const Mapping mapping : kMappings) {
    for (const auto& items : MakePlan(problem, Domains(8), kTiling, mapping).domains) {
      EXPECT_EQ(items.size(), 2);
    }
  }
}

TEST(Flops, CountOnlyVisiblePairs) {
  Problem problem = MakeProblem(DType::kF16, 8, {{4, 4}, {3, 1}}, 2, 1);
  problem.value_dim = 4;
  problem.rules.causal = true;
  EXPECT_EQ(FlopsOf(problem), 2 * (8 + 4) * 2 * (10 + 1));
}

TEST(TileCache, EvictsTheLeastRecentlyUsed) {
  TileCache cache(20);
  EXPECT_FALSE(cache.Read(1, 10));
  EXPECT_FALSE(cache.Read(2, 10));
  EXPECT_TRUE(cache.Read(1, 10));
  EXPECT_FALSE(cache.Read(3, 10));
  EXPECT_TRUE(cache.Read(1, 10));
  EXPECT_FALSE(cache.Read(2, 10));
  EXPECT_FALSE(cache.Read(4, 30));
  EXPECT_FALSE(cache.Read(4, 30));
}

Traffic Model(const Problem& problem, const Topology& topology, Mapping mapping, int64_t reads) {
  return Total(
      ModelTraffic(problem, topology, MakePlan(problem, topology, kTiling, mapping), reads));
}

TEST(CacheModel, MatchesACountByHand) {
  // Each of 2 heads has 4 blocks that read its 500 keys of 32 bytes. Q is 2 x 512 x 16 bytes.
  const Problem problem = MakeProblem(DType::kF16, 8, {{512, 500}}, 2, 2);
  const Topology one_head_fits = Domains(1, 1, 20'000);
  const Traffic kept = Model(problem, one_head_fits, Mapping::kHeadFirst, kAllReads);
  EXPECT_DOUBLE_EQ(kept.hit_bytes, 2 * 3 * 16'000);
  EXPECT_DOUBLE_EQ(kept.miss_bytes, 2 * 16'000 + 16'384);
  const Traffic lost = Model(problem, one_head_fits, Mapping::kBlockFirst, kAllReads);
  EXPECT_DOUBLE_EQ(lost.hit_bytes, 0);
  EXPECT_DOUBLE_EQ(lost.miss_bytes, 2 * 4 * 16'000 + 16'384);
}

TEST(CacheModel, SamplingStaysCloseToAFullReplay) {
  for (const bool causal : {false, true}) {
    Problem problem = MakeProblem(DType::kBF16, 128, {{16384, 16384}}, 64, 64);
    problem.rules.causal = causal;
    for (const Mapping mapping : kMappings) {
      const Traffic full = Model(problem, Presets()[0].topology, mapping, kAllReads);
      const Traffic sampled = Model(problem, Presets()[0].topology, mapping, 1 << 19);
      EXPECT_NEAR(sampled.hit_rate(), full.hit_rate(), 0.05)
          << "causal " << causal << ", mapping " << static_cast<int>(mapping);
      EXPECT_DOUBLE_EQ(sampled.hit_bytes + sampled.miss_bytes, full.hit_bytes + full.miss_bytes);
    }
  }
}

// The paper's largest shape, with one workgroup on a compute unit and with two.
TEST(CacheModel, OnMi300xOnlyHeadFirstOrdersHit) {
  const Problem problem = MakeProblem(DType::kBF16, 128, {{128 << 10, 128 << 10}}, 128, 128);
  const Preset& mi300x = Presets()[0];
  ASSERT_EQ(mi300x.topology.domain_kind, "XCD");
  for (const int32_t resident : {1, 2}) {
    Tiling tiling = mi300x.tiling;
    tiling.items_per_worker = resident;
    const auto hit_rate = [&](Mapping mapping) {
      const Plan plan = MakePlan(problem, mi300x.topology, tiling, mapping);
      return Total(ModelTraffic(problem, mi300x.topology, plan, 1 << 22)).hit_rate();
    };
    const double best = hit_rate(Mapping::kSwizzledHeadFirst);
    EXPECT_GE(best, 0.8);
    // Workers that shared each tile perfectly would still miss it once.
    EXPECT_LT(best, 1 - 1.0 / (38 * resident));
    EXPECT_LT(hit_rate(Mapping::kHeadFirst), best);
    EXPECT_LT(hit_rate(Mapping::kBlockFirst), 0.2);
    EXPECT_LT(hit_rate(Mapping::kSwizzledBlockFirst), 0.2);
  }
}

TEST(Explain, ListsEachDomainsHeads) {
  const Problem problem = MakeProblem(DType::kF16, 8, {{256, 256}, {256, 256}}, 8, 8);
  const auto heads = [&](Mapping mapping) {
    return Summarize(problem, Domains(4), kTiling, mapping).domains[1].heads;
  };
  EXPECT_EQ(heads(Mapping::kBlockFirst), (std::vector{HeadSeries{1, 13, 4}}));
  EXPECT_EQ(heads(Mapping::kSwizzledHeadFirst), (std::vector{HeadSeries{4, 7, 1}}));
}

}  // namespace
}  // namespace attnd::scheduler
