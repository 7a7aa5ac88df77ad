// Paged and quantized K/V. Every run also checks what the pages hold afterwards.
#include <algorithm>
#include <cmath>

#include "kernels/api/elements.h"
#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

using reference::UsePages;

constexpr std::array<std::optional<DType>, 3> kCaches = {std::nullopt, DType::kFp8, DType::kInt8};

class Paged : public Conformance {
 protected:
  void ExpectSeededBatchesMatch(uint32_t seeds, const RandomShape& shape) {
    const Lengths sizes = {{128, 128}, {64, 64}, {128, 128}, {192, 128}, {80, 80}, {256, 256}, {}};
    const std::array page_sizes = {16, 1, 3, 256, 64};
    for (uint32_t seed = 0; seed < seeds; ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      std::mt19937 random(seed);
      auto [key_dim, value_dim] = sizes[seed % sizes.size()];
      if (key_dim == 0) key_dim = static_cast<int32_t>(1 + random() % 150);
      if (value_dim == 0) value_dim = static_cast<int32_t>(1 + random() % 150);
      Problem problem =
          RandomProblem(kTypes[random() % 3], key_dim, value_dim, seed % 2 == 0, random, shape);
      UsePages(problem, page_sizes[seed % page_sizes.size()],
               kCaches[std::min(seed % 4, seed % 3)]);
      for (Sequence& sequence : problem.sequences) {
        if (GetParam().route == Target::Route::kGrpc) {
          // A step has one pool, and its first key stands at 0.
          sequence.query_position -= std::exchange(sequence.key_position, 0);
        } else if (seed % 3 == 0) {
          sequence.cache = static_cast<int32_t>(random() % kMaxCaches);
        }
      }
      ExpectStepMatches(problem, static_cast<int32_t>(random() % 12), 1 + shape.most_queries / 50);
    }
  }
};
INSTANTIATE_TEST_SUITE_P(On, Paged, testing::ValuesIn(KernelTargets()),
                         testing::PrintToStringParamName());

Problem OneHead(const Lengths& lengths, int32_t page_size, std::optional<DType> quantized = {}) {
  Problem problem = MakeProblem(DType::kF32, 128, lengths);
  UsePages(problem, page_size, quantized);
  return problem;
}

TEST_P(Paged, SeededBatches) { ExpectSeededBatchesMatch(35, {}); }

TEST_P(Paged, SeededDecodeBatches) {
  ExpectSeededBatchesMatch(42, {.most_queries = kMaxDecodeQueries, .most_keys = 2000});
}

TEST_P(Paged, EachCacheUnderEachQueryType) {
  for (const DType dtype : kTypes) {
    for (const std::optional<DType> quantized : kCaches) {
      for (const int32_t dim : {64, 128}) {
        Problem problem = MakeProblem(dtype, dim, {{1, 530}, {2, 17}, {8, 64}}, 12, 3);
        problem.rules.causal = true;
        UsePages(problem, 16, quantized);
        ExpectStepMatches(problem, 2);
      }
    }
  }
}

TEST_P(Paged, AwkwardHeadSizes) {
  const Lengths sizes = {{1, 1},     {7, 9},   {17, 15},   {33, 64}, {96, 96},
                         {127, 129}, {575, 1}, {576, 512}, {8, 576}, {100, 36}};
  for (size_t i = 0; i < sizes.size(); ++i) {
    for (const std::optional<DType> quantized : kCaches) {
      Problem problem = MakeProblem(kTypes[i % 3], sizes[i].first, {{1, 101}, {3, 10}}, 6, 2);
      problem.value_dim = sizes[i].second;
      problem.v_in_k = problem.key_dim == 576 || problem.key_dim == 100;
      UsePages(problem, i % 2 == 0 ? 5 : 16, quantized);
      ExpectStepMatches(problem, 3);
    }
  }
}

// One sequence leaves workers idle, so a kernel that can split its keys does.
TEST_P(Paged, GroupsAndQueriesOverCutKeys) {
  const Lengths shapes = {{1, 1}, {1, 8}, {2, 3},  {3, 1},  {4, 1},  {4, 4},   {5, 7},  {7, 2},
                          {8, 1}, {8, 8}, {16, 1}, {17, 5}, {64, 1}, {128, 1}, {128, 2}};
  for (size_t i = 0; i < shapes.size(); ++i) {
    const auto [group, queries] = shapes[i];
    const int32_t keys = group * queries > 32 ? 700 : 2100;
    Problem problem =
        MakeProblem(kTypes[2 - i % 3], i % 2 == 0 ? 128 : 64, {{queries, keys}}, group);
    problem.rules.causal = true;
    if (i % 4 == 1) reference::AddMask(problem, queries);
    for (int32_t head = 0; head < group; ++head) {
      problem.sinks.push_back(5 + std::sin(head));
      if (i % 5 == 2) problem.alibi_slopes.push_back(0.004F / static_cast<float>(1 + head));
    }
    UsePages(problem, 16, kCaches[i / 5]);
    ExpectStepMatches(problem, queries);
  }
}

// A kernel may have a smaller form for many queries that each see few keys.
TEST_P(Paged, NarrowWindowsOnSmallHeads) {
  for (size_t i = 0; i < 2 * kCaches.size(); ++i) {
    Lengths lengths;
    for (int32_t j = 0; j < 100; ++j) lengths.emplace_back(1, 1 + j * 37 % 90);
    lengths.insert(lengths.end(), {{1, 900}, {3, 130}, {8, 600}});
    Problem problem =
        MakeProblem(kTypes[1 + i % 2], i % 3 == 0 ? 48 : 64, lengths, i % 2 == 0 ? 12 : 20, 4);
    problem.rules.causal = true;
    problem.rules.window_left = 127 + 70 * i;
    problem.sinks.assign(problem.q_heads, 1);
    UsePages(problem, 16, kCaches[i / 2]);
    ExpectStepMatches(problem, 1);
  }
}

TEST_P(Paged, OneLongSequenceAmongShortOnes) {
  Lengths lengths(20, {1, 40});
  lengths[7] = {1, 20'000};
  Problem problem = MakeProblem(DType::kBF16, 64, lengths, 4, 1);
  UsePages(problem, 16);
  ExpectStepMatches(problem, 1);
  // The parts lie far from the query, and at different distances.
  problem.alibi_slopes = {0.5F, 1e-2F, 1e-3F, 1e-4F};
  problem.sequences[7].query_position = 3'000'000;
  problem.dtype = DType::kF32;
  ExpectStepMatches(problem, 1);
}

TEST_P(Paged, WholePromptIsAppendedAndAttended) {
  for (const std::optional<DType> quantized : kCaches) {
    Problem problem = MakeProblem(DType::kBF16, 128, {{300, 300}, {77, 400}}, 4, 2);
    problem.rules.causal = true;
    UsePages(problem, 16, quantized);
    ExpectStepMatches(problem, 300, 13);
  }
}

TEST_P(Paged, LseIsOptional) {
  for (const Lengths& lengths : {Lengths{{1, 1500}}, Lengths{{40, 50}, {2, 0}}}) {
    InEachType(OneHead(lengths, 16), [&](Sample& sample) {
      sample.want_lse = false;
      Run(sample);
      EXPECT_OK(reference::Compare(sample));
    });
  }
}

TEST_P(Paged, NaNPastTheEnd) {
  InEachType(OneHead({{1, 13}}, 4), [&](Sample& sample) {
    Ramp(sample);
    Run(sample);
    ExpectRows(sample, {6});
  });
}

TEST_P(Paged, NaNBeforeTheWindow) {
  for (const auto& [window, mean] : {std::pair{7, 35.5}, {4, 37.0}, {10, 34.0}}) {
    Problem problem = OneHead({{1, 40}}, 16);
    problem.rules.window_left = window;
    InEachType(problem, [&, mean = mean](Sample& sample) {
      Ramp(sample);
      Run(sample);
      ExpectRows(sample, {mean});
    });
  }
}

// The stored q.k are 0 and 4, and the stored values 0 and 2.
TEST_P(Paged, ScalesApply) {
  for (const DType quantized : {DType::kFp8, DType::kInt8}) {
    Problem problem = OneHead({{1, 2}}, 16, quantized);
    problem.scale = 1;
    problem.key_scales = {0.25F};
    problem.value_scales = {0.5F};
    InEachType(problem, [&](Sample& sample) {
      Set(sample, All(1.0F / 32), [](int64_t j) { return Index(j) / 4; }, Index);
      Run(sample);
      ExpectRows(sample, {1 / (1 + std::exp(-1.0))});
    });
  }
}

// A sequence with one key gives that key's value back, so this reads each code by itself.
TEST_P(Paged, EveryCodeIsWidenedExactly) {
  // int8 arithmetic divides by a scale and multiplies by it again, each rounded in f32.
  const float slack = GetParam().precision() == Precision::kInt8 ? 1e-6F : 0;
  for (const DType quantized : {DType::kFp8, DType::kInt8}) {
    Problem problem = OneHead(Lengths(256, {1, 1}), 16, quantized);
    problem.value_scales = {1};
    const auto value = [&](int64_t code) {
      const auto byte = static_cast<uint8_t>(code);
      return LoadElement(quantized, &byte, 0);
    };
    InEachType(problem, [&](Sample& sample) {
      Set(sample, All(0), All(0), value);
      Run(sample);
      for (int64_t i = 0; i < 256 * 128; ++i) {
        const float out = LoadElement(sample.problem.dtype, sample.out.data(), i);
        const float code = value(i / 128);
        ASSERT_TRUE(std::isnan(code) ? std::isnan(out)
                                     : std::abs(out - code) <= slack * std::abs(code))
            << NameOf(quantized) << " code " << i / 128 << " gave " << out;
      }
    });
  }
}

TEST_P(Paged, BatchInvariantBits) {
  for (const auto& [quantized, keys] :
       {std::pair{kCaches[0], 19802}, {kCaches[1], 3001}, {kCaches[0], 300}}) {
    Problem problem = MakeProblem(DType::kBF16, 64, {{1, keys}}, 14, 2);
    problem.rules.causal = true;
    problem.batch_invariant = true;
    UsePages(problem, 16, quantized);
    if (!Supports(problem)) continue;
    Sample alone(problem, 1);
    Run(alone);
    EXPECT_OK(reference::Compare(alone));
    size_t mapping = 1;
    for (const Lengths& neighbours :
         {Lengths{{9, 9}}, {{10, 10}}, Lengths(keys > 300 ? 40 : 200, {2, 90})}) {
      Problem batch = problem;
      for (const auto& [queries, keys] : neighbours) batch.Append(queries, keys);
      ExpectSameBitsIn(batch, alone, scheduler::kMappings[mapping++]);
    }
  }
}

}  // namespace
}  // namespace attnd::test
