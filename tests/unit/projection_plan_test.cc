#include "server/scheduler/projection/projection_plan.h"

#include <algorithm>
#include <array>
#include <random>
#include <set>

#include <gtest/gtest.h>

#include "server/scheduler/models/projection_traffic.h"

namespace attnd::scheduler {
namespace {

constexpr std::array kOrders = {Stationary::kInput, Stationary::kWeight};

Topology OneDomain(int32_t workers, int64_t cache_bytes) {
  return {"L2", {{workers, cache_bytes}}};
}

struct Case {
  Projection projection;
  Topology topology;
  TileShape shape;
};

std::vector<Case> RandomCases() {
  std::mt19937 random(6);
  const auto upto = [&](int32_t most) { return static_cast<int32_t>(1 + random() % most); };
  std::vector<Case> cases(600);
  for (Case& each : cases) {
    each.projection = {.dtype = upto(2) == 1 ? DType::kF32 : DType::kBF16,
                       .tokens = upto(upto(200)),
                       .inputs = upto(64),
                       .outputs = upto(upto(200))};
    each.shape = {.tokens = upto(24), .outputs = upto(24), .workers = upto(upto(3))};
    each.topology.domains.resize(upto(8));
    const int32_t cache_bytes = upto(1 << 15);
    for (CacheDomain& domain : each.topology.domains) {
      domain = {upto(12), int64_t{cache_bytes} * upto(2)};
    }
  }
  return cases;
}

// Walks each domain's tiles with room for one block and one moving tile, and counts what it loads.
ProjectionTraffic Replay(const Projection& projection, const ProjectionPlan& plan) {
  const bool input_stays = plan.stationary == Stationary::kInput;
  const double element = SizeOf(projection.dtype);
  ProjectionTraffic traffic;
  for (const std::vector<OutputTile>& tiles : plan.domains) {
    std::set<int32_t> held;
    int32_t passing = -1;
    for (const OutputTile& tile : tiles) {
      const int32_t staying = input_stays ? tile.first_token : tile.first_output;
      const int32_t moving = input_stays ? tile.first_output : tile.first_token;
      if (!held.empty() && *held.begin() / plan.block != staying / plan.block) {
        held.clear();
        passing = -1;
      }
      const bool new_staying = held.insert(staying).second;
      const bool new_moving = std::exchange(passing, moving) != moving;
      if (input_stays ? new_staying : new_moving) {
        traffic.input_bytes += element * tile.tokens * projection.inputs;
      }
      if (input_stays ? new_moving : new_staying) {
        traffic.weight_bytes += element * tile.outputs * projection.inputs;
      }
      traffic.output_bytes += element * tile.tokens * tile.outputs;
    }
  }
  return traffic;
}

TEST(ProjectionPlan, EveryOutputIsInOneTileForAnySizesAndDomains) {
  for (const auto& [projection, topology, shape] : RandomCases()) {
    for (const Stationary order : kOrders) {
      const ProjectionPlan plan = PlanProjection(projection, topology, {&shape, 1}, order);
      ASSERT_EQ(plan.stationary, order);
      ASSERT_EQ(plan.domains.size(), topology.domains.size());
      std::set<std::pair<int32_t, int32_t>> corners;
      for (const auto& tiles : plan.domains) {
        for (const OutputTile& tile : tiles) {
          ASSERT_TRUE(corners.emplace(tile.first_token, tile.first_output).second);
          ASSERT_EQ(tile.first_token % shape.tokens, 0);
          ASSERT_EQ(tile.first_output % shape.outputs, 0);
          ASSERT_GT(std::min(tile.tokens, tile.outputs), 0);
          ASSERT_EQ(tile.tokens, std::min(shape.tokens, projection.tokens - tile.first_token));
          ASSERT_EQ(tile.outputs, std::min(shape.outputs, projection.outputs - tile.first_output));
        }
      }
      ASSERT_EQ(std::ssize(corners), CeilDiv(projection.tokens, shape.tokens) *
                                         CeilDiv(projection.outputs, shape.outputs));
    }
  }
}

TEST(ProjectionPlan, NoDomainRunsAnExtraWaveAndBlocksFitTheCache) {
  for (const auto& [projection, topology, shape] : RandomCases()) {
    const ProjectionPlan plan = PlanProjection(projection, topology, {&shape, 1});
    const auto at_once = [&workers = shape.workers](const CacheDomain& domain) {
      return int64_t{std::max(1, domain.workers / workers)};
    };
    int64_t wave = 0;
    for (const CacheDomain& domain : topology.domains) wave += at_once(domain);
    const bool input_stays = plan.stationary == Stationary::kInput;
    const int32_t side = input_stays ? shape.tokens : shape.outputs;
    const int64_t rows = std::min(plan.block, input_stays ? projection.tokens : projection.outputs);
    ASSERT_EQ(plan.block % side, 0);
    for (size_t index = 0; index < plan.domains.size(); ++index) {
      const CacheDomain& domain = topology.domains[index];
      ASSERT_LE(std::ssize(plan.domains[index]), CeilDiv(plan.size(), wave) * at_once(domain));
      if (plan.block == side) continue;
      ASSERT_LE(3 * rows * projection.inputs * SizeOf(projection.dtype), domain.cache_bytes);
    }
  }
}

TEST(ProjectionPlan, TheInputStaysOnlyWithFewerTokensThanOutputs) {
  const TileShape shape{16, 16};
  const auto order = [&](int32_t tokens) {
    return PlanProjection({.tokens = tokens, .inputs = 8, .outputs = 64}, OneDomain(4, 1 << 20),
                          {&shape, 1})
        .stationary;
  };
  EXPECT_EQ(order(63), Stationary::kInput);
  EXPECT_EQ(order(64), Stationary::kWeight);
}

TEST(ProjectionPlan, TakesTheFirstShapeWithTheLeastCostTimesWaves) {
  const std::vector<TileShape> shapes = {
      {128, 256, 1, 2.0F}, {128, 128, 1, 1.1F}, {64, 256, 1, 1.1F}, {128, 128, 4, 0.4F}};
  const auto shape = [&](int32_t outputs) {
    return PlanProjection({.tokens = 128, .inputs = 8, .outputs = outputs}, OneDomain(8, 1 << 20),
                          shapes)
        .shape;
  };
  EXPECT_EQ(shape(2048), shapes[0]);
  EXPECT_EQ(shape(1024), shapes[1]);
  EXPECT_EQ(shape(256), shapes[3]);
}

TEST(ProjectionTraffic, EqualsACountOfThePlansOwnLoads) {
  for (const auto& [projection, topology, shape] : RandomCases()) {
    const SchemeTraffic schemes = CompareSchemes(projection, topology, shape);
    for (const Stationary order : kOrders) {
      ASSERT_EQ(schemes.Of(order),
                Replay(projection, PlanProjection(projection, topology, {&shape, 1}, order)));
    }
    ASSERT_EQ(schemes.adaptive,
              Replay(projection, PlanProjection(projection, topology, {&shape, 1})));
  }
}

TEST(ProjectionTraffic, GivesThePublishedFormulasWithoutACache) {
  constexpr double kM = 512;
  constexpr double kN = 768;
  constexpr double kK = 3072;
  const SchemeTraffic schemes =
      CompareSchemes({DType::kF16, 512, 768, 3072}, OneDomain(1, 0), {16, 16});
  EXPECT_EQ(schemes.no_reuse.total(), 2 * 3 * kM * kN * kK);
  EXPECT_EQ(schemes.input_stationary.total(), 2 * (kM * kN + kM / 16 * kN * kK + kM * kK));
  EXPECT_EQ(schemes.weight_stationary.total(), 2 * (kK / 16 * kM * kN + kN * kK + kM * kK));
  EXPECT_EQ(schemes.adaptive, schemes.input_stationary);
}

TEST(ProjectionTraffic, TakesTheLargestSizes) {
  const Projection largest{DType::kF32, kMaxTokens, kMaxFeatures, kMaxFeatures};
  const Topology topology{"XCD", std::vector(8, CacheDomain{38, 4 << 20})};
  const SchemeTraffic schemes = CompareSchemes(largest, topology, {1, 1});
  EXPECT_EQ(schemes.input_stationary.weight_bytes, schemes.no_reuse.weight_bytes);
  EXPECT_EQ(schemes.weight_stationary.input_bytes, schemes.no_reuse.input_bytes);
}

}  // namespace
}  // namespace attnd::scheduler
