// Kernels whose products are in fp8. They are given only problems that permit it.
#include <cmath>

#include "kernels/api/elements.h"
#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

class Fp8Arithmetic : public Conformance {
 protected:
  static Problem Permitting(const Lengths& lengths, int32_t heads = 1, int32_t kv_heads = 1) {
    Problem problem = MakeProblem(DType::kBF16, 128, lengths, heads, kv_heads);
    problem.precision = Precision::kFp8;
    return problem;
  }

  static void Multiply(std::vector<uint8_t>& tensor, const Values& factor) {
    for (int64_t i = 0; i < std::ssize(tensor) / 2; ++i) {
      StoreElement(DType::kBF16, tensor.data(), i,
                   factor(i / 128) * LoadElement(DType::kBF16, tensor.data(), i));
    }
  }

  void ExpectMatch(Sample& sample, int query_step = 1) {
    Run(sample);
    EXPECT_OK(reference::Compare(sample, query_step));
  }
};
INSTANTIATE_TEST_SUITE_P(On, Fp8Arithmetic, testing::ValuesIn(KernelTargets(Precision::kFp8)),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Fp8Arithmetic);

TEST_P(Fp8Arithmetic, SeededBatches) {
  constexpr std::array<std::optional<DType>, 3> kCaches = {std::nullopt, DType::kFp8, DType::kInt8};
  for (uint32_t seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    Problem problem = RandomProblem(kTypes[1 + seed % 2], seed % 5 == 0 ? 96 : 128,
                                    seed % 7 == 0 ? 72 : 128, true, random);
    problem.precision = Precision::kFp8;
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

TEST_P(Fp8Arithmetic, ManyItemsAWorker) {
  Lengths lengths;
  for (int32_t i = 0; i < 150; ++i) lengths.emplace_back(9 + i % 3, i * 37 % 700 * (i % 4) / 3);
  Sample sample(Permitting(lengths, 4, 2), 1);
  ExpectMatch(sample, 5);
}

// Values far from zero show a sum that stops growing, which normal ones hide.
TEST_P(Fp8Arithmetic, LongSums) {
  Sample sample(Permitting({{9, 140'000}}), 1);
  ExpectMatch(sample);
  Fill(sample.v, DType::kBF16, 128,
       [](int64_t key) { return 1 + static_cast<float>(key % 7) / 9; });
  ExpectMatch(sample, 8);
}

TEST_P(Fp8Arithmetic, ScalesFollowTheData) {
  Sample sample(Permitting({{100, 512}}), 1);
  Multiply(sample.q, [](int64_t row) { return row % 2 == 0 ? 1e-6F : 1e-9F; });
  Multiply(sample.k, [](int64_t key) { return key < 256 ? 1e6F : 1e2F; });
  Multiply(sample.v, [](int64_t key) { return key / 128 == 1 ? 0 : 1e20F; });
  ExpectMatch(sample);
}

TEST_P(Fp8Arithmetic, HugeEqualScoresShareTheWeight) {
  Sample sample(Permitting({{10, 300}}), 1);
  for (const float key : {1e9F, -1e9F}) {
    Set(sample, All(1), All(key), [](int64_t j) { return j < 150 ? 1.0F : 2.0F; });
    Run(sample);
    EXPECT_NEAR(LoadElement(DType::kBF16, sample.out.data(), 0), 1.5, 0.03);
  }
}

TEST_P(Fp8Arithmetic, NaNWhereNoQueryLooks) {
  Problem problem = Permitting({{20, 300}, {0, 50}, {30, 30}});
  problem.rules = {.causal = true, .window_left = 100};
  Sample sample(problem, 1);
  for (auto* tensor : {&sample.k, &sample.v}) {
    Multiply(*tensor, [](int64_t key) { return key < 180 || (key >= 300 && key < 350) ? NAN : 1; });
  }
  ExpectMatch(sample);
}

TEST_P(Fp8Arithmetic, BatchInvariantBits) {
  Problem problem = Permitting({{150, 300}}, 6, 2);
  problem.batch_invariant = true;
  Sample alone(problem, 1);
  Run(alone);
  problem.Append(700, 700);
  ExpectSameBitsIn(problem, alone, scheduler::Mapping::kBlockFirst);
}

}  // namespace
}  // namespace attnd::test
