// Pages that keep their own scales: one for each token and head, or an MLA record's four. Every run
// also checks the stored bits.
#include <cfloat>
#include <cmath>

#include "kernels/api/elements.h"
#include "kernels/reference/run.h"
#include "tests/conformance/options/problems.h"

namespace attnd::test {
namespace {

class OwnScales : public OptionTest {};
INSTANTIATE_TEST_SUITE_P(On, OwnScales, testing::ValuesIn(OptionTargets()),
                         testing::PrintToStringParamName());

class DirectOwnScales : public OptionTest {};
INSTANTIATE_TEST_SUITE_P(On, DirectOwnScales,
                         testing::ValuesIn(OptionTargets(Target::Route::kDirect)),
                         testing::PrintToStringParamName());

class StoredScales : public Conformance {};
INSTANTIATE_TEST_SUITE_P(On, StoredScales, testing::ValuesIn(DeviceTargets()),
                         testing::PrintToStringParamName());

// Multiplies vector i by factor(i).
void Magnify(std::vector<uint8_t>& tensor, DType dtype, int32_t dim, const Values& factor) {
  for (int64_t first = 0; first < std::ssize(tensor) / SizeOf(dtype); first += dim) {
    const float by = factor(first / dim);
    for (int64_t i = first; i < first + dim; ++i) {
      StoreElement(dtype, tensor.data(), i, LoadElement(dtype, tensor.data(), i) * by);
    }
  }
}

// Vectors of magnitudes from 1e-7 to 1e4. Then come zeros, NaN, an infinity, and the least
// subnormal.
TEST_P(StoredScales, AreTheReferencesBits) {
  for (const DType dtype : kTypes) {
    const Lengths lengths = {{0, 41}, {0, 2}};
    for (Problem problem :
         {GroupedProblem(dtype, 128, lengths, 2, 2, kFp8ByToken),
          GroupedProblem(dtype, 7, lengths, 3, 3, kFp8ByToken),
          GroupedProblem(dtype, 200, lengths, 1, 1, kInt8ByToken),
          MlaProblem(dtype, lengths, 1, kInt8ByToken), MlaProblem(dtype, lengths, 1, kRecords)}) {
      problem.sequences[1].cache = 1;
      if (problem.key_dim == 200) problem.value_dim = 33;
      Sample sample(problem, problem.key_dim);
      sample.appended = 41;
      for (const auto& [side, dim] :
           {std::pair{&sample.k, problem.key_dim}, {&sample.v, problem.value_dim}}) {
        if (side->empty()) continue;
        Magnify(*side, dtype, dim, [](int64_t i) {
          return i == 20 || i == 23 ? 0 : std::pow(10.0F, Index(i % 12) - 7);
        });
        StoreElement(dtype, side->data(), 21 * dim + dim / 2, NAN);
        StoreElement(dtype, side->data(), 22 * dim + 1, -INFINITY);
        (*side)[23 * dim * SizeOf(dtype)] = 1;
      }
      EXPECT_OK(RunPasses(sample, {})) << NameOf(dtype) << ", D = " << problem.key_dim;
    }
  }
}

// The run holds the device to `after`, and this holds `after` to the format.
TEST_P(StoredScales, TakeTheLargestElementToTheLastCode) {
  for (const CacheForm& cache : {kFp8ByToken, kInt8ByToken}) {
    const bool fp8 = cache.quantized == DType::kFp8;
    Sample sample(GroupedProblem(DType::kF32, 2, {{0, 1}}, 1, 1, cache), 0);
    sample.appended = 1;
    Set(sample, All(0), All(8), All(0));
    StoreElement(DType::kF32, sample.k.data(), 1, fp8 ? -896 : -254);
    ASSERT_OK(RunPasses(sample, {}));
    const int64_t slot = sample.pages.slots[0].index;
    const CacheLayer pages = sample.pages.after[0].OnHost();
    EXPECT_EQ(pages.k_scales[slot], 2);
    EXPECT_EQ(pages.v_scales[slot], FLT_MIN);
    EXPECT_EQ(LoadElement(sample.problem.kv_dtype(), pages.k, 2 * slot), 4);
    EXPECT_EQ(LoadElement(sample.problem.kv_dtype(), pages.k, 2 * slot + 1), fp8 ? -448 : -127);
  }
}

TEST_P(StoredScales, LieInARecordAsVllmHasThem) {
  Sample sample(MlaProblem(DType::kBF16, {{0, 1}}, 1, kRecords), 0);
  sample.appended = 1;
  Fill(sample.k, DType::kBF16, 64,
       [](int64_t i) { return std::ldexp(448.0F, static_cast<int>(i / 2)); });
  ASSERT_OK(RunPasses(sample, {}));
  const uint8_t* record = &sample.pages.after[0].k[sample.pages.slots[0].index * 656];
  EXPECT_EQ(std::count(record, record + 512, 0x7e), 512);
  for (int group = 0; group < 4; ++group) {
    EXPECT_EQ(LoadElement(DType::kF32, record + 512, group), 1 << group);
  }
  EXPECT_EQ(LoadElement(DType::kBF16, record + 528, 63), 448 * 16);
}

TEST_P(OwnScales, ByTokenUnderEachQueryType) {
  for (size_t i = 0; i < 2 * kTypes.size(); ++i) {
    Problem problem = GroupedProblem(kTypes[i % 3], std::array{64, 128, 128, 24, 256, 64}[i],
                                     {{1, 150}, {2, 17}, {11, 40}}, i < 3 ? 8 : 6, 2,
                                     i % 2 == 0 ? kFp8ByToken : kInt8ByToken);
    if (i == 3) problem.value_dim = 70;
    ExpectStepMatches(problem, 2, 2);
  }
}

TEST_P(OwnScales, RecordsUnderEachQueryType) {
  for (const DType dtype : kTypes) {
    ExpectStepMatches(
        MlaProblem(dtype, {{1, 70}, {9, 9}}, dtype == DType::kBF16 ? 16 : 3, kRecords), 2, 4);
  }
}

TEST_P(DirectOwnScales, LongDecodeAndPrefill) {
  for (const Problem& problem : {GroupedProblem(DType::kBF16, 128, {{1, 2100}}, 4, 1, kFp8ByToken),
                                 GroupedProblem(DType::kF16, 64, {{2, 1300}}, 1, 1, kInt8ByToken),
                                 GroupedProblem(DType::kBF16, 128, {{140, 300}}, 2, 1, kFp8ByToken),
                                 MlaProblem(DType::kBF16, {{1, 600}}, 16, kRecords),
                                 MlaProblem(DType::kBF16, {{2, 70}}, 128, kRecords),
                                 MlaProblem(DType::kBF16, {{1, 140}}, 64, kFp8ByToken)}) {
    ExpectStepMatches(problem, 70, 13);
  }
}

// Within one sequence, keys differ by up to 1e4, and so do values. Where a mask hides the large
// values, the small ones make the result. f16 would lose those beside the large ones' scale.
TEST_P(DirectOwnScales, HoldAtAnyMagnitude) {
  struct Magnitudes {
    float least, most;
    bool hides_large = false;
  };
  constexpr int32_t kKeys = 45;
  for (const Magnitudes& range :
       {Magnitudes{1e-3, 1e-3}, {1e3, 1e3}, {1e-1, 1e3}, {1e-3, 1e1, true}}) {
    SCOPED_TRACE(testing::Message() << range.least << " to " << range.most);
    const auto magnitude = [&](int64_t step) {
      return range.least * std::pow(range.most / range.least, Index(step) / 4);
    };
    for (Problem problem :
         {GroupedProblem(DType::kF16, 128, {{2, kKeys}}, 4, 1, kFp8ByToken),
          GroupedProblem(DType::kF16, 64, {{10, kKeys}}, 2, 1, kInt8ByToken),
          GroupedProblem(DType::kBF16, 128, {{2, kKeys}}, 4, 1, kFp8ByToken),
          MlaProblem(range.most > 1e2 ? DType::kBF16 : DType::kF16, {{1, kKeys}}, 16, kRecords)}) {
      problem.scale /= range.most;
      if (range.hides_large) reference::AddMask(problem, kKeys);
      IfSupported(problem, [&](Sample& sample) {
        sample.appended = 5;
        Magnify(sample.k, problem.dtype, problem.key_dim,
                [&](int64_t key) { return magnitude(problem.v_in_k ? key % 5 : key / 3 % 5); });
        Magnify(sample.v, problem.dtype, problem.value_dim,
                [&](int64_t key) { return magnitude(key % 5); });
        for (size_t i = 0; i < sample.masks.size(); ++i) sample.masks[i] = i % 5 == 0 ? 1 : 0;
        Run(sample);
        EXPECT_OK(reference::Compare(sample));
      });
    }
  }
}

// Steps of any type may share a pool, so keys and values need not lie in the range of q's type.
// Those of f16 overflow it here, or vanish in it, while scores and results do neither.
TEST_P(DirectOwnScales, NeedNotSuitTheQueryType) {
  struct Case {
    DType dtype;
    float key_factor, value_factor;
  };
  // fp8 arithmetic loses values under about 2^-90, whether or not pages hold them.
  const float tiny = GetParam().precision() == Precision::kFp8 ? 0x1p-80F : 0x1p-100F;
  for (const Case& each : {Case{DType::kF16, 0x1p40F, 0x1p16F}, Case{DType::kF16, 0x1p-40F, 1},
                           Case{DType::kBF16, 0x1p60F, tiny}}) {
    for (const int32_t queries : {1, 20}) {
      Problem problem = GroupedProblem(each.dtype, 128, {{queries, 700}, {queries, 150}}, 4, 2,
                                       queries == 1 ? kInt8ByToken : kFp8ByToken);
      problem.scale /= each.key_factor;
      IfSupported(problem, [&](Sample& sample) {
        Tensors tensors = sample.PrepareRun();
        reference::CacheBytes& cache = sample.pages.after[0];
        Magnify(cache.k_scales, DType::kF32, 1, All(each.key_factor));
        Magnify(cache.v_scales, DType::kF32, 1, All(each.value_factor));
        reference::DeviceCopies copies(*GetParam().backend->runtime);
        const std::vector<CacheLayer> caches = copies.Upload(sample.pages.after).value();
        tensors.caches = caches;
        ASSERT_OK(RunDirectly(sample.problem, tensors, scheduler::Mapping::kAuto));
        EXPECT_OK(reference::Compare(sample, 7))
            << each.key_factor << ", " << queries << " queries";
      });
    }
  }
}

// int8 has no NaN, so its scale must carry it.
TEST_P(DirectOwnScales, ZerosAreExactAndNaNShows) {
  const Lengths lengths(3, {1, 5});
  for (const Problem& problem : {GroupedProblem(DType::kBF16, 128, lengths, 1, 1, kFp8ByToken),
                                 GroupedProblem(DType::kF16, 64, lengths, 1, 1, kInt8ByToken),
                                 MlaProblem(DType::kBF16, lengths, 16, kRecords)}) {
    IfSupported(problem, [&](Sample& sample) {
      sample.appended = 5;
      Set(sample, All(1), All(0), All(0));
      StoreElement(problem.dtype, sample.k.data(), 2 * problem.key_dim, NAN);
      StoreElement(problem.dtype, (problem.v_in_k ? sample.k : sample.v).data(),
                   12 * problem.key_dim, INFINITY);
      Run(sample);
      const int64_t row = int64_t{problem.q_heads} * problem.value_dim;
      EXPECT_TRUE(std::isnan(LoadElement(problem.dtype, sample.out.data(), 0)));
      EXPECT_FALSE(std::isfinite(LoadElement(problem.dtype, sample.out.data(), 2 * row)));
      for (int64_t i = row; i < 2 * row; ++i)
        ASSERT_EQ(LoadElement(problem.dtype, sample.out.data(), i), 0);
    });
  }
}

}  // namespace
}  // namespace attnd::test
