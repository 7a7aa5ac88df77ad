// The head sizes for which fast kernels have code of their own, with every option.
#include <array>

#include "kernels/api/elements.h"
#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

class HeadSizes : public Conformance {};
INSTANTIATE_TEST_SUITE_P(On, HeadSizes, testing::ValuesIn(KernelTargets()),
                         testing::PrintToStringParamName());

constexpr std::array<std::pair<int32_t, int32_t>, 9> kSizes = {{{40, 56},
                                                                {96, 72},
                                                                {192, 128},
                                                                {160, 104},
                                                                {256, 256},
                                                                {200, 248},
                                                                {512, 512},
                                                                {456, 504},
                                                                {576, 512}}};

TEST_P(HeadSizes, SeededBatches) {
  constexpr std::array kPageSizes = {0, 16, 0, 1, 0, 48};
  for (uint32_t seed = 0; seed < kSizes.size() * kPageSizes.size(); ++seed) {
    std::mt19937 random(seed);
    const auto [key_dim, value_dim] = kSizes[seed / kPageSizes.size()];
    Problem problem =
        RandomProblem(kTypes[1 + random() % 2], key_dim, value_dim, seed % 3 != 0, random);
    if (const int32_t page_size = kPageSizes[seed % kPageSizes.size()]) {
      reference::UsePages(problem, page_size,
                          page_size == 48 ? std::optional(DType::kFp8) : std::nullopt);
    }
    if (!Supports(problem)) continue;
    Sample sample(problem, seed);
    Run(sample);
    EXPECT_OK(reference::Compare(sample, 7)) << "seed " << seed;
  }
}

// Each worker takes several items, some with no keys, and keeps its buffers from one to the next.
TEST_P(HeadSizes, ManyItemsAWorker) {
  Lengths lengths;
  for (int32_t i = 0; i < 100; ++i) lengths.emplace_back(9 + i % 3, i * 37 % 400 * (i % 4) / 3);
  for (const int32_t page_size : {0, 16}) {
    Problem problem = MakeProblem(DType::kBF16, page_size == 0 ? 256 : 192, lengths, 4, 1);
    problem.v_in_k = true;
    if (page_size > 0) problem.value_dim = 128;
    reference::UsePages(problem, page_size);
    if (!Supports(problem)) continue;
    Sample sample(problem, 1);
    Run(sample);
    EXPECT_OK(reference::Compare(sample, 11));
  }
}

TEST_P(HeadSizes, LatentDecode) {
  for (const auto& [heads, page_size] : Lengths{{16, 16}, {128, 1}, {40, 64}, {8, 32}, {3, 0}}) {
    Problem problem = MakeProblem(DType::kBF16, 576,
                                  {{1, 1500}, {heads == 16 ? 1 : 2, 65}, {1, 0}, {1, 9}}, heads, 1);
    problem.value_dim = 512;
    problem.v_in_k = true;
    problem.rules.causal = true;
    reference::UsePages(problem, page_size);
    if (!Supports(problem)) continue;
    Sample sample(problem, heads);
    if (page_size > 0) sample.appended = 2;
    Run(sample);
    EXPECT_OK(reference::Compare(sample));
  }
}

// Sequences are long enough to go round a ring of tiles several times.
TEST_P(HeadSizes, LatentAndWideHeadsInEachCache) {
  struct Heads {
    int32_t key_dim;
    int32_t value_dim;
    bool v_in_k;
  };
  constexpr std::array<Heads, 5> kHeads = {
      {{576, 512, true}, {512, 512, false}, {528, 488, true}, {576, 464, false}, {320, 256, true}}};
  constexpr std::array<std::optional<DType>, 3> kCaches = {std::nullopt, DType::kFp8, DType::kInt8};
  constexpr std::array kPageSizes = {64, 1, 16, 24};
  for (uint32_t seed = 0; seed < kHeads.size() * kCaches.size(); ++seed) {
    const auto [key_dim, value_dim, v_in_k] = kHeads[seed % kHeads.size()];
    Problem problem = MakeProblem(kTypes[2 - seed % 2], key_dim, {{1, 900}, {2, 77}, {19, 430}}, 8,
                                  v_in_k ? 1 : 2);
    problem.value_dim = value_dim;
    problem.v_in_k = v_in_k;
    problem.rules.causal = true;
    if (seed % 4 == 2) problem.rules.window_left = 405;
    reference::UsePages(problem, kPageSizes[seed % kPageSizes.size()],
                        kCaches[seed % kCaches.size()]);
    if (GetParam().route == Target::Route::kDirect) problem.sequences[1].cache = 1;
    if (!Supports(problem)) continue;
    Sample sample(problem, seed);
    sample.appended = 2;
    Run(sample);
    EXPECT_OK(reference::Compare(sample, 9)) << "seed " << seed;
  }
}

// Full tiles of rows, in two to four splits each, make the largest merges.
TEST_P(HeadSizes, ManyRowsInFewSplits) {
  for (const auto& [keys, dtype] : {std::pair{260, DType::kBF16}, {520, DType::kF16}}) {
    Lengths lengths(14, {8, keys});
    lengths[3] = {5, keys * 3 / 4};
    Problem problem = MakeProblem(dtype, 512, lengths, 8, 1);
    problem.v_in_k = true;
    problem.sinks.assign(problem.q_heads, 4);
    reference::UsePages(problem, 16);
    if (!Supports(problem)) continue;
    Sample sample(problem, keys);
    Run(sample);
    EXPECT_OK(reference::Compare(sample, 7));
  }
}

TEST_P(HeadSizes, LatentWithEveryOption) {
  for (uint32_t seed = 0; seed < 8; ++seed) {
    std::mt19937 random(seed);
    Problem problem = RandomProblem(kTypes[1 + seed % 2], 576, 512, seed % 4 == 0, random);
    problem.v_in_k = true;
    problem.batch_invariant = true;
    reference::UsePages(problem, seed % 3 * 16,
                        seed % 3 == 2 ? std::optional(DType::kFp8) : std::nullopt);
    if (!Supports(problem)) continue;
    Sample sample(problem, seed);
    Run(sample);
    EXPECT_OK(reference::Compare(sample, 17)) << "seed " << seed;
  }
}

// A kernel may treat scores that are small against the cap apart from the others.
TEST_P(HeadSizes, SoftcapsFromTightToHuge) {
  for (const float cap : {1e-3F, 0.7F, 6.0F, 20.0F, 30.0F, 50.0F, 1e4F, 1e12F}) {
    Problem problem = MakeProblem(DType::kF32, 128, {{40, 400}});
    problem.softcap = cap;
    ExpectMatches(problem, 3);
    problem.scale *= 4;
    ExpectMatches(problem, 3);
  }
}

// Most keys lie far down the cap's curve. In the second run the best ones do too.
TEST_P(HeadSizes, SoftcapOfNegativeScores) {
  Problem problem = MakeProblem(DType::kF32, 128, {{20, 3000}});
  problem.softcap = 30;
  InEachType(problem, [&](Sample& sample) {
    for (const float best : {0.0F, -1.5F}) {
      Fill(sample.q, sample.problem.dtype, 128, All(1));
      Fill(sample.k, sample.problem.dtype, 128, [&](int64_t key) {
        return key % 500 == 0 ? best : -1.2F - static_cast<float>(key % 61) / 8;
      });
      Run(sample);
      EXPECT_OK(reference::Compare(sample, 9));
    }
  });
}

TEST_P(HeadSizes, BatchInvariantBits) {
  for (const int32_t dim : {256, 512}) {
    for (const auto& [queries, keys] : Lengths{{2, 3000}, {70, 200}}) {
      Problem problem = MakeProblem(DType::kBF16, dim, {{queries, keys}}, 3, 1);
      problem.softcap = 7;
      problem.batch_invariant = true;
      if (!Supports(problem)) continue;
      Sample alone(problem, 1);
      Run(alone);
      problem.Append(130, 140);
      ExpectSameBitsIn(problem, alone, scheduler::Mapping::kBlockFirst);
    }
  }
}

// Kernels may multiply a quantized cache in f16, whose range bf16 queries can leave at either end.
TEST_P(HeadSizes, QueriesBeyondF16OnQuantizedPages) {
  for (const int32_t dim : {128, 576}) {
    for (const float size : {0x1p20F, 0x1p-30F}) {
      Problem problem = MakeProblem(DType::kBF16, dim, {{2, 100}}, 4, 1);
      problem.value_dim = std::min(dim, 512);
      problem.scale /= size;
      reference::UsePages(problem, 16, DType::kFp8);
      if (!Supports(problem)) continue;
      Sample sample(problem, dim);
      for (int64_t i = 0; i < 8 * dim; ++i) {
        const float element =
            i % dim == dim - 1 ? 16 : LoadElement(DType::kBF16, sample.q.data(), i);
        StoreElement(DType::kBF16, sample.q.data(), i, size * element);
      }
      Run(sample);
      EXPECT_OK(reference::Compare(sample)) << "D = " << dim << ", size " << size;
    }
  }
}

}  // namespace
}  // namespace attnd::test
