// Kernels whose products are in fp8 or int8. Those in int8 run the other suites as well.
#include <cmath>

#include "kernels/api/elements.h"
#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

class CoarseArithmetic : public Conformance {
 protected:
  static Problem Permitting(const Lengths& lengths, int32_t heads = 1, int32_t kv_heads = 1) {
    Problem problem = MakeProblem(DType::kBF16, 128, lengths, heads, kv_heads);
    problem.precision = GetParam().precision();
    return problem;
  }

  static void Multiply(std::vector<uint8_t>& tensor, const Values& factor) {
    for (int64_t i = 0; i < std::ssize(tensor) / 2; ++i) {
      StoreElement(DType::kBF16, tensor.data(), i,
                   factor(i / 128) * LoadElement(DType::kBF16, tensor.data(), i));
    }
  }

  void ExpectMatch(Sample& sample, int query_step = 1) {
    if (!Supports(sample.problem)) return;
    Run(sample);
    EXPECT_OK(reference::Compare(sample, query_step));
  }
};
INSTANTIATE_TEST_SUITE_P(On, CoarseArithmetic,
                         testing::ValuesIn(KernelTargets({Precision::kFp8, Precision::kInt8})),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CoarseArithmetic);

TEST_P(CoarseArithmetic, SeededBatches) {
  constexpr std::array<std::optional<DType>, 3> kCaches = {std::nullopt, DType::kFp8, DType::kInt8};
  for (uint32_t seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    Problem problem = RandomProblem(kTypes[1 + seed % 2], seed % 5 == 0 ? 96 : 128,
                                    seed % 7 == 0 ? 72 : 128, true, random);
    problem.precision = GetParam().precision();
    // The tolerance is for scores of unit deviation, and for more than a few rows.
    problem.scale = 1 / std::sqrt(static_cast<float>(problem.key_dim));
    problem.Append(40, 40);
    if (seed % 4 >= 2) reference::UsePages(problem, 1 + seed % 3 * 15, kCaches[seed / 4 % 3]);
    if (!Supports(problem)) continue;
    SCOPED_TRACE(seed);
    Sample sample(problem, seed);
    sample.appended = 5;
    ExpectMatch(sample);
  }
}

TEST_P(CoarseArithmetic, SplitKeysOfAScaledCache) {
  Problem problem = Permitting({{41, 4200}}, 4, 2);
  reference::UsePages(problem, 16, DType::kFp8);
  Sample sample(problem, 1);
  ExpectMatch(sample, 5);
}

TEST_P(CoarseArithmetic, ManyItemsAWorker) {
  Lengths lengths;
  for (int32_t i = 0; i < 150; ++i) lengths.emplace_back(9 + i % 3, i * 37 % 700 * (i % 4) / 3);
  Sample sample(Permitting(lengths, 4, 2), 1);
  ExpectMatch(sample, 5);
}

// Values far from zero show a sum that stops growing, which normal ones hide.
TEST_P(CoarseArithmetic, LongSums) {
  Sample sample(Permitting({{9, 140'000}}), 1);
  ExpectMatch(sample);
  Fill(sample.v, DType::kBF16, 128,
       [](int64_t key) { return 1 + static_cast<float>(key % 7) / 9; });
  ExpectMatch(sample, 8);
}

TEST_P(CoarseArithmetic, ScalesFollowTheData) {
  Sample sample(Permitting({{100, 512}}), 1);
  Multiply(sample.q, [](int64_t row) { return row % 2 == 0 ? 1e-6F : 1e-9F; });
  Multiply(sample.k, [](int64_t key) { return key < 256 ? 1e6F : 1e2F; });
  Multiply(sample.v, [](int64_t key) { return key / 128 == 1 ? 0 : 1e20F; });
  ExpectMatch(sample);
}

TEST_P(CoarseArithmetic, HugeEqualScoresShareTheWeight) {
  Sample sample(Permitting({{10, 300}}), 1);
  for (const float key : {1e9F, -1e9F}) {
    Set(sample, All(1), All(key), [](int64_t j) { return j < 150 ? 1.0F : 2.0F; });
    Run(sample);
    EXPECT_NEAR(LoadElement(DType::kBF16, sample.out.data(), 0), 1.5, 0.03);
  }
}

TEST_P(CoarseArithmetic, NaNWhereNoQueryLooks) {
  Problem problem = Permitting({{20, 300}, {0, 50}, {30, 30}});
  problem.rules = {.causal = true, .window_left = 100};
  Sample sample(problem, 1);
  for (auto* tensor : {&sample.k, &sample.v}) {
    Multiply(*tensor, [](int64_t key) { return key < 180 || (key >= 300 && key < 350) ? NAN : 1; });
  }
  ExpectMatch(sample);
}

TEST_P(CoarseArithmetic, BatchInvariantBits) {
  Problem problem = Permitting({{150, 300}}, 6, 2);
  problem.batch_invariant = true;
  Sample alone(problem, 1);
  Run(alone);
  problem.Append(700, 700);
  ExpectSameBitsIn(problem, alone, scheduler::Mapping::kBlockFirst);
}

class Int8Arithmetic : public CoarseArithmetic {};
INSTANTIATE_TEST_SUITE_P(On, Int8Arithmetic, testing::ValuesIn(KernelTargets({Precision::kInt8})),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Int8Arithmetic);

// Keys on both sides of a step's end, and rows on both sides of a register tile's and a band's.
TEST_P(Int8Arithmetic, TailsAtTheLargestHeads) {
  for (const auto& lengths : Lengths{{4, 63}, {5, 64}, {6, 65}, {7, 129}, {33, 513}, {61, 70}}) {
    Sample sample(MakeProblem(DType::kBF16, 512, {lengths}), lengths.first);
    ExpectMatch(sample, 1 + lengths.first / 16);
  }
}

// Every head size leaves its own tails in a group, a granule and a panel.
TEST_P(Int8Arithmetic, EveryHeadSize) {
  const int32_t step = GetParam().route == Target::Route::kDirect ? 1 : 23;
  for (int32_t dim = 1; dim <= kMaxHeadDim; dim += step) {
    SCOPED_TRACE(dim);
    Problem problem = MakeProblem(kTypes[dim % 3], dim, {{3, 9}});
    problem.value_dim = kMaxHeadDim + 1 - dim;
    Sample sample(problem, dim);
    ExpectMatch(sample);
  }
}

// A real model's keys share a part that is many times their spread, and that softmax ignores.
TEST_P(Int8Arithmetic, KeysShareALargePart) {
  Sample sample(MakeProblem(DType::kF32, 64, {{40, 300}}), 1);
  for (int64_t i = 5; i < 300 * 64; i += 32) {
    StoreElement(DType::kF32, sample.k.data(), i,
                 LoadElement(DType::kF32, sample.k.data(), i) + 60);
  }
  ExpectMatch(sample);
}

// Such keys are among those from which the centre is made, and share a step with the others.
TEST_P(Int8Arithmetic, HugeKeysBehindTheMask) {
  Problem problem = Permitting({{9, 128}});
  reference::AddMask(problem, 128);
  for (const float huge : {1e6F, 3e37F}) {
    Sample sample(problem, 1);
    for (int64_t i = 0; i < std::ssize(sample.masks); ++i) sample.masks[i] = i % 8 != 0;
    for (auto* tensor : {&sample.k, &sample.v}) {
      Multiply(*tensor, [&](int64_t key) { return key % 8 == 0 ? huge : 1; });
    }
    ExpectMatch(sample);
  }
}

// One key, like a real model's first, takes most of the weight and has a small value. With one
// scale for a row's weights, all others would round to 0.
TEST_P(Int8Arithmetic, ManySmallWeightsBesideOneLarge) {
  Problem problem = Permitting({{9, 2000}});
  problem.scale = 1.0F / 128;
  if (!Supports(problem)) return;
  Sample sample(problem, 1);
  Set(
      sample, All(1), [](int64_t key) { return key == 0 ? 8.0F : 0; },
      [](int64_t key) { return key == 0 ? 0 : 1.0F; });
  Run(sample);
  ExpectRows(sample, std::vector(9, 1999 / (1999 + std::exp(8.0))));
}

// Codes at the ends of their range make the largest sums, in which a saturating instruction, or a
// wrong sign of either operand, shows.
TEST_P(Int8Arithmetic, LargestSumsOfEitherSign) {
  Problem problem = MakeProblem(DType::kF32, kMaxHeadDim, {{4, 600}});
  problem.scale = 1.0F / kMaxHeadDim;
  if (!Supports(problem)) return;
  Sample sample(problem, 1);
  const auto sign = [](int64_t i) { return i % 2 == 0 ? 1.0F : -1.0F; };
  Set(sample, sign, sign, sign);
  Run(sample);
  const double mean = std::tanh(1.0);
  ExpectRows(sample, {mean, -mean, mean, -mean});
}

// A head of several items packs its keys once for all of them, and one with a single item packs
// for itself.
TEST_P(Int8Arithmetic, ItemsOfAHeadShareItsPackedKeys) {
  Problem problem = MakeProblem(DType::kBF16, 16, {{600, 700}, {20, 600}, {530, 130}}, 2, 2);
  problem.batch_invariant = true;
  for (const PositionRules& rules :
       {PositionRules{.causal = true}, {.window_left = 70, .window_right = 9}, {.chunk = 200}}) {
    problem.rules = rules;
    Sample sample(problem, 1);
    ExpectMatch(sample, 13);
  }
}

}  // namespace
}  // namespace attnd::test
