// Inputs whose results can be worked out by hand. The reference has to pass these too.
#include <cmath>
#include <cstring>

#include <sys/mman.h>

#include "absl/cleanup/cleanup.h"
#include "kernels/api/elements.h"
#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

constexpr float kNaN = NAN;
constexpr float kInf = INFINITY;
constexpr int32_t kDim = 128;

class KnownAnswer : public Conformance {};
INSTANTIATE_TEST_SUITE_P(On, KnownAnswer, testing::ValuesIn(KnownAnswerTargets()),
                         testing::PrintToStringParamName());

Problem OneHead(const Lengths& lengths, const PositionRules& rules = {}) {
  Problem problem = MakeProblem(DType::kF32, kDim, lengths);
  problem.rules = rules;
  return problem;
}

TEST_P(KnownAnswer, RowWithNoKeys) {
  Problem problem = OneHead({{6, 10}});
  reference::AddMask(problem, 10);
  InEachType(problem, [&](Sample& sample) {
    Ramp(sample);
    for (int i = 0; i < 60; ++i) sample.masks[i] = i / 10 < 5 && i % 10 <= i / 10 ? 0x80 : 0;
    Run(sample);
    ExpectRows(sample, {0, 0.5, 1, 1.5, 2, 0});
    EXPECT_EQ(sample.lse[5], -kInf);
  });
}

TEST_P(KnownAnswer, MaskCoversTheLastKeys) {
  Problem problem = OneHead({{2, 6}});
  reference::AddMask(problem, 2);
  InEachType(problem, [&](Sample& sample) {
    Ramp(sample);
    sample.masks = {1, 0, 0, 0};
    Run(sample);
    ExpectRows(sample, {2, 1.5});
  });
}

TEST_P(KnownAnswer, MoreQueriesThanKeys) {
  InEachType(OneHead({{34, 1}}, {.causal = true}), [&](Sample& sample) {
    Set(sample, All(1), All(1), All(1));
    Run(sample);
    std::vector<double> expected(34, 0);
    expected[33] = 1;
    ExpectRows(sample, expected);
    for (int row = 0; row < 33; ++row) EXPECT_EQ(sample.lse[row], -kInf);
  });
}

TEST_P(KnownAnswer, EmptySequences) {
  for (const int32_t dim : {120, 128}) {
    const Problem problem = MakeProblem(DType::kF32, dim, {{0, 0}, {0, 0}, {0, 0}, {1, 1}}, 21, 7);
    InEachType(problem, [&](Sample& sample) {
      Fill(sample.v, sample.problem.dtype, dim, Index);
      Run(sample);
      ExpectRows(sample, {0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 5, 6, 6, 6});
    });
  }
}

TEST_P(KnownAnswer, NoKeysUnderEveryMapping) {
  InEachType(OneHead({{4, 0}}), [&](Sample& sample) {
    for (const scheduler::Mapping mapping : scheduler::kMappings) {
      Run(sample, mapping);
      ExpectRows(sample, {0, 0, 0, 0});
      EXPECT_EQ(sample.lse, std::vector(4, -kInf));
    }
  });
}

TEST_P(KnownAnswer, NoQueries) {
  InEachType(OneHead({{0, 5}}), [&](Sample& sample) {
    Run(sample);
    EXPECT_TRUE(sample.out.empty());
  });
}

TEST_P(KnownAnswer, CausalAlignsBottomRight) {
  InEachType(OneHead({{1, 13}}, {.causal = true}), [&](Sample& sample) {
    Ramp(sample);
    Run(sample);
    ExpectRows(sample, {6});
  });
}

TEST_P(KnownAnswer, PaddingStaysOutOfTheSumAndLseIsNatural) {
  InEachType(OneHead({{1, 17}, {1, 8}}), [&](Sample& sample) {
    Set(sample, All(0), All(1), All(1));
    Run(sample);
    ExpectRows(sample, {1, 1});
    EXPECT_NEAR(sample.lse[0], 2.8332, 1e-4);
    EXPECT_NEAR(sample.lse[1], 2.0794, 1e-4);
  });
}

TEST_P(KnownAnswer, PositionRules) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  const std::vector<std::pair<PositionRules, std::vector<double>>> cases = {
      {{.causal = true, .window_left = 3}, {0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5}},
      {{.window_left = 0, .window_right = 2}, {1, 2, 3, 4, 5, 6, 6.5, 7}},
      {{.chunk = 3}, {1, 1, 1, 4, 4, 4, 6.5, 6.5}},
      {{.causal = true, .window_right = 5, .chunk = 4}, {0, 0.5, 1, 1.5, 4, 4.5, 5, 5.5}},
      {{.window_left = kHuge, .window_right = kHuge, .chunk = kHuge}, std::vector(8, 3.5)}};
  for (const auto& entry : cases) {
    InEachType(OneHead({{8, 8}}, entry.first), [&](Sample& sample) {
      Ramp(sample);
      Run(sample);
      ExpectRows(sample, entry.second);
    });
  }
}

TEST_P(KnownAnswer, ChunksRoundDownAtNegativeAndHugePositions) {
  for (const int64_t position : {int64_t{-2}, kMaxPosition - 6}) {
    Problem problem = OneHead({{4, 4}}, {.chunk = 4});
    problem.sequences[0].query_position = problem.sequences[0].key_position = position;
    InEachType(problem, [&](Sample& sample) {
      Ramp(sample);
      Run(sample);
      ExpectRows(sample, {0.5, 0.5, 2.5, 2.5});
    });
  }
}

TEST_P(KnownAnswer, NaNInTheNeighbours) {
  InEachType(OneHead({{0, 3}, {1, 13}, {0, 200}}), [&](Sample& sample) {
    const auto own = [](int64_t j) { return j >= 3 && j < 16 ? Index(j - 3) : kNaN; };
    Set(sample, All(0), own, own);
    Run(sample);
    ExpectRows(sample, {6});
  });
}

TEST_P(KnownAnswer, NaNOutsideTheWindow) {
  Problem problem = OneHead({{1, 60}}, {.causal = true, .window_left = 7});
  problem.sequences[0].query_position = 39;
  InEachType(problem, [&](Sample& sample) {
    const auto seen = [](int64_t j) { return j >= 32 && j < 40 ? Index(j) : kNaN; };
    Set(sample, All(0), seen, seen);
    Run(sample);
    ExpectRows(sample, {35.5});
  });
}

TEST_P(KnownAnswer, ProductOverflowsF16) {
  InEachType(OneHead({{1, 2}}), [&](Sample& sample) {
    Set(
        sample, All(256), [](int64_t j) { return j == 0 ? 256.0F : 0; },
        [](int64_t j) { return Index(j + 1); });
    Run(sample);
    ExpectRows(sample, {1});
  });
}

// Key 150 scores far above the rest, at sizes up to near f32's limit and of either sign.
TEST_P(KnownAnswer, ExtremeScores) {
  for (const float size : {3.0F, 300.0F, 3e4F, 3e9F, 1.1e18F}) {
    for (const float sign : {1.0F, -1.0F}) {
      Problem problem = OneHead({{1, 300}});
      problem.scale = 1;
      InEachType(problem, [&](Sample& sample) {
        if (sample.problem.dtype == DType::kF16 && size > 3e4F) return;
        SCOPED_TRACE(size * sign);
        const auto key = [&](int64_t j) { return (j == 150) == (sign > 0) ? 2 * size : size; };
        Set(sample, All(sign * size), key, [](int64_t j) { return j == 150 ? 7.0F : 1.0F; });
        Run(sample);
        ExpectRows(sample, {7});
        EXPECT_TRUE(std::isfinite(sample.lse[0]));
      });
    }
  }
}

TEST_P(KnownAnswer, EqualHugeScoresShareTheWeight) {
  InEachType(OneHead({{1, 257}}), [&](Sample& sample) {
    Set(sample, All(-6e4F), All(6e4F), Index);
    Run(sample);
    ExpectRows(sample, {128});
  });
}

// One large value outweighs the earlier keys a hundredfold, in a partial tile and in a whole one.
TEST_P(KnownAnswer, ValuesNearTheLimit) {
  for (const int32_t keys : {200, 256}) {
    Problem problem = OneHead({{1, keys}});
    problem.scale = 1.0F / kDim;
    InEachType(problem, [&](Sample& sample) {
      const float large = sample.problem.dtype == DType::kF16 ? 0x1p15F : 0x1p126F;
      Set(
          sample, All(1), [](int64_t j) { return j == 199 ? 5.0F : 0; },
          [&](int64_t j) { return j == 199 ? large : 0; });
      Run(sample);
      ExpectRows(sample, {large * std::exp(5.0) / (keys - 1 + std::exp(5.0))});
    });
  }
}

TEST_P(KnownAnswer, Sinks) {
  Problem problem = MakeProblem(DType::kF32, kDim, {{1, 4096}, {1, 0}}, 3, 1);
  problem.rules = {.causal = true, .window_left = 2};
  problem.sinks = {0, -kInf, 3e38F};
  InEachType(problem, [&](Sample& sample) {
    Set(sample, All(0), All(1), All(1));
    Run(sample);
    ExpectRows(sample, {0.75, 1, 0, 0, 0, 0});
    EXPECT_NEAR(sample.lse[0], std::log(4.0), 1e-4);
    EXPECT_EQ(std::vector(sample.lse.begin() + 3, sample.lse.end()), problem.sinks);
  });
}

// The scores are 2 tanh(0) - 1 and 2 tanh(2).
TEST_P(KnownAnswer, SoftcapComesBeforeAlibi) {
  Problem problem = OneHead({{1, 2}});
  problem.scale = 4.0F / kDim;
  problem.softcap = 2;
  problem.alibi_slopes = {1};
  InEachType(problem, [&](Sample& sample) {
    Set(sample, All(1), Index, Index);
    Run(sample);
    ExpectRows(sample, {1 / (1 + std::exp(-1 - 2 * std::tanh(2.0)))});
  });
}

TEST_P(KnownAnswer, OffsetsPast32Bits) {
  if (GetParam().route == Target::Route::kGrpc) GTEST_SKIP() << "no message is that large";
  if (GetParam().page_size > 0) GTEST_SKIP() << "the tests of pages cover this";
  // A key at elements 0, 2^31 and 2^32, in memory of which only those pages are written.
  constexpr int32_t kGap = (1 << 24) - 1;
  Problem problem = MakeProblem(DType::kBF16, kDim, {{1, 1}, {0, kGap}, {1, 1}, {0, kGap}, {1, 1}});
  problem.v_in_k = true;
  if (!Supports(problem)) return;
  const size_t bytes = BytesOf(problem).k;
  void* keys = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (keys == MAP_FAILED) GTEST_SKIP() << "no 8 GiB of address space";
  const absl::Cleanup unmap = [&] { munmap(keys, bytes); };
  for (const auto& [offset, value] : {std::pair{0L, 1.0F}, {1L << 31, 7.0F}, {1L << 32, 9.0F}}) {
    for (int d = 0; d < kDim; ++d) StoreElement(problem.dtype, keys, offset + d, value);
  }
  Sample sample(MakeProblem(DType::kBF16, kDim, {{3, 0}}), 0);
  Tensors tensors = sample.PrepareRun();
  tensors.k = tensors.v = keys;
  const absl::Status status = RunDirectly(problem, tensors, scheduler::Mapping::kAuto);
  if (absl::IsResourceExhausted(status)) GTEST_SKIP() << "the device has no 8 GiB free";
  ASSERT_OK(status);
  ExpectRows(sample, {1, 7, 9});
}

}  // namespace
}  // namespace attnd::test
