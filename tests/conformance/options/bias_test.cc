// The additive bias.
#include <cfloat>
#include <cmath>

#include "kernels/api/elements.h"
#include "tests/conformance/options/problems.h"

namespace attnd::test {
namespace {

class Biased : public OptionTest {};
INSTANTIATE_TEST_SUITE_P(On, Biased, testing::ValuesIn(OptionTargets()),
                         testing::PrintToStringParamName());

class DirectBiased : public OptionTest {};
INSTANTIATE_TEST_SUITE_P(On, DirectBiased, testing::ValuesIn(OptionTargets(Target::Route::kDirect)),
                         testing::PrintToStringParamName());

// For a bias of [queries, keys].
void SetBias(Sample& sample, const std::function<float(int64_t, int64_t)>& value) {
  const Bias bias = sample.problem.bias.value_or(Bias());
  for (int64_t i = 0; i < bias.elements; ++i) {
    StoreElement(bias.dtype, sample.bias.data(), i,
                 value(i / bias.query_stride, i % bias.query_stride));
  }
}

Problem OneBiasedSequence(DType dtype, DType bias, int32_t queries, int32_t keys) {
  Problem problem = MakeProblem(dtype, 64, {{queries, keys}}, 2, 1);
  reference::AddBias(problem, bias, {.sequences = false, .heads = false});
  return problem;
}

// As torch.finfo's min.
float LowestOf(DType dtype) {
  return dtype == DType::kF32 ? -FLT_MAX : (dtype == DType::kF16 ? -65504 : -0x1.fep127F);
}

TEST_P(Biased, EachBroadcast) {
  for (uint32_t has = 0; has < 16; ++has) {
    SCOPED_TRACE(has);
    const DType dtype = kTypes[has % 3];
    Problem problem = GroupedProblem(dtype, has % 4 == 1 ? 24 : 64, {{1, 67}, {11, 19}, {2, 0}}, 4,
                                     2, has % 2 == 0 ? kContiguous : kCacheForms[has / 2 % 6]);
    problem.rules.causal = has % 5 < 2;
    reference::AddBias(problem, has % 7 < 3 ? DType::kF32 : dtype,
                       {(has & 1) != 0, (has & 2) != 0, (has & 4) != 0, (has & 8) != 0});
    ExpectStepMatches(problem, 1);
  }
}

// Were the cap to come second, the last key's weight would be e^0.76 times the first's, not e^2.
TEST_P(Biased, IsAddedAfterTheSoftcap) {
  Problem problem = OneBiasedSequence(DType::kBF16, DType::kF32, 1, 2);
  problem.softcap = 1;
  IfSupported(problem, [&](Sample& sample) {
    Ramp(sample);
    SetBias(sample, [](int64_t, int64_t key) { return 2 * Index(key); });
    Run(sample);
    ExpectQueries(sample, {1 / (1 + std::exp(-2.0))});
  });
}

// PyTorch's masks hide keys with the lowest finite value, and a row of nothing else is uniform.
// Only -inf makes an empty row. There are enough keys to be split, and for whole tiles to be
// hidden.
TEST_P(Biased, LowestValuesAndMinusInfinity) {
  constexpr int32_t kKeys = 1200;
  for (const auto& [dtype, bias] : {std::pair{DType::kF32, DType::kF32},
                                    {DType::kF16, DType::kF16},
                                    {DType::kBF16, DType::kBF16},
                                    {DType::kBF16, DType::kF32}}) {
    IfSupported(
        OneBiasedSequence(dtype, bias, 5, kKeys), [&, lowest = LowestOf(bias)](Sample& sample) {
          Set(sample, All(0), All(1), [](int64_t key) { return key < kKeys / 4 ? 1.0F : 5.0F; });
          SetBias(sample, [&](int64_t query, int64_t key) {
            const bool early = key < kKeys / 4;
            return std::array{lowest, -INFINITY, early ? lowest : 0, early ? 0 : lowest,
                              early ? -INFINITY : lowest}[query];
          });
          Run(sample);
          ExpectQueries(sample, {4, 0, 5, 1, 5});
          EXPECT_OK(reference::Compare(sample));
        });
  }
}

// The lowest f32 swallows any score, in float64 too.
TEST_P(DirectBiased, PaddedRowsOfRandomData) {
  IfSupported(OneBiasedSequence(DType::kBF16, DType::kF32, 70, 70), [&](Sample& sample) {
    SetBias(sample,
            [](int64_t query, int64_t key) { return key < 20 || key > query ? -FLT_MAX : 0; });
    Run(sample);
    EXPECT_OK(reference::Compare(sample));
  });
}

TEST_P(DirectBiased, SeveralTilesInEitherMemory) {
  for (const int32_t dim : {64, 128}) {
    Problem problem = MakeProblem(kTypes[dim / 64], dim, {{133, 261}, {1, 700}}, 2, 64 * 2 / dim);
    problem.rules.causal = dim == 128;
    reference::AddBias(problem, dim == 64 ? problem.dtype : DType::kF32);
    IfSupported(problem, [&](Sample& sample) {
      ASSERT_OK(RunIn(sample, dim == 64 ? Memory::kDevice : Memory::kHost, Memory::kHost));
      EXPECT_OK(reference::Compare(sample, 11));
    });
  }
}

TEST_P(DirectBiased, ColumnsArePositionsInPages) {
  for (Problem problem : {GroupedProblem(DType::kBF16, 128, {{1, 90}, {9, 40}}, 2, 1, kPlainPages),
                          MlaProblem(DType::kBF16, {{2, 70}}, 16, kRecords)}) {
    problem.rules.window_left = 50;
    problem.sequences[0].key_position += 64;
    problem.sequences[0].query_position += 64;
    reference::AddBias(problem, DType::kBF16);
    ExpectStepMatches(problem, 1);
  }
}

}  // namespace
}  // namespace attnd::test
