// Lists, bias and scales in the pages, together and with every other option.
#include <algorithm>
#include <utility>

#include "tests/conformance/options/problems.h"

namespace attnd::test {
namespace {

class MixedOptions : public OptionTest {};
INSTANTIATE_TEST_SUITE_P(On, MixedOptions, testing::ValuesIn(OptionTargets()),
                         testing::PrintToStringParamName());

class Coverage : public Conformance {};
INSTANTIATE_TEST_SUITE_P(On, Coverage, testing::ValuesIn(DeviceTargets()),
                         testing::PrintToStringParamName());

TEST_P(MixedOptions, SeededBatches) {
  for (uint32_t seed = 0; seed < 36; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const auto from_one_to = [&](int32_t most) {
      return static_cast<int32_t>(1 + random() % most);
    };
    const auto coin = [&] { return random() % 2 == 0; };
    const bool latent = seed % 9 == 8;
    const int32_t dim = latent ? 576 : (seed % 3 == 0 ? from_one_to(100) : 64 * from_one_to(2));
    Problem problem =
        RandomProblem(kTypes[std::min<uint32_t>(random() % 4, 2)], dim, latent ? 512 : dim, coin(),
                      random, {.most_queries = latent ? 4 : 24, .most_keys = latent ? 70 : 150});
    problem.v_in_k |= latent;
    const CacheForm cache = latent ? kRecords : kCacheForms[random() % kCacheForms.size()];
    reference::UsePages(problem, cache.page_size, cache.quantized, cache.scaling);
    for (Sequence& sequence : problem.sequences) {
      // No key may stand before 0, and a step's first stands there.
      const bool stepped = problem.paged() && GetParam().route == Target::Route::kGrpc;
      const int64_t first = stepped ? 0 : std::abs(sequence.key_position);
      sequence.query_position += first - std::exchange(sequence.key_position, first);
    }
    if (seed % 4 != 0) {
      const int32_t block = coin() ? 1 : from_one_to(20);
      problem.lists = {from_one_to(150 / block), block, coin() ? 1 : problem.kv_heads};
    }
    if (seed % 4 < 2) {
      reference::AddBias(problem, coin() ? DType::kF32 : problem.dtype,
                         {coin(), coin(), coin(), true});
    }
    ExpectStepMatches(problem, from_one_to(5) - 1, 2);
  }
}

// The other tests pass over a kernel that declines an option, so they would not notice if all did.
TEST_P(Coverage, SomeKernelTakesEachOption) {
  MarkRun();
  const auto expect_taken = [&](Problem problem) {
    for (const int options : {0, 1, 2, 3, 7}) {
      problem.lists.reset();
      problem.bias.reset();
      if ((options & 1) != 0) problem.lists = {5, options, options == 1 ? 1 : problem.kv_heads};
      if ((options & 2) != 0) reference::AddBias(problem, DType::kF32);
      if ((options & 4) != 0) {
        problem.batch_invariant = true;
        problem.softcap = 3;
        problem.alibi_slopes.assign(problem.q_heads, 0.1F);
        problem.sinks = problem.alibi_slopes;
      }
      EXPECT_TRUE(std::ranges::any_of(GetParam().backend->kernels,
                                      [&](const auto& kernel) {
                                        return !kernel->for_decode() &&
                                               kernel->precision() == Precision::kExact &&
                                               kernel->Supports(problem);
                                      }))
          << NameOf(problem.dtype) << " on " << NameOf(problem.kv_dtype()) << " with scaling "
          << static_cast<int>(problem.scaling) << ", D = " << problem.key_dim << ", options "
          << options;
    }
  };
  const Lengths lengths = {{1, 50}, {40, 40}};
  for (const DType dtype : kTypes) {
    expect_taken(MlaProblem(dtype, lengths, 16, kRecords));
    for (const CacheForm& cache : kCacheForms) {
      expect_taken(MlaProblem(dtype, lengths, 128, cache));
      for (const int32_t dim : {7, 128})
        expect_taken(GroupedProblem(dtype, dim, lengths, 6, 2, cache));
    }
  }
}

}  // namespace
}  // namespace attnd::test
