// Random data against the reference.
#include <algorithm>
#include <cmath>
#include <thread>
#include <utility>

#include "attnd/merge.h"
#include "attnd/tensor.h"
#include "kernels/api/elements.h"
#include "server/rpc/convert/enums.h"
#include "tests/conformance/fixture.h"

namespace attnd::test {
namespace {

class RandomData : public Conformance {};
INSTANTIATE_TEST_SUITE_P(On, RandomData, testing::ValuesIn(KernelTargets()),
                         testing::PrintToStringParamName());

std::vector<uint8_t> Rows(const std::vector<uint8_t>& tensor, int64_t total, int64_t first,
                          int64_t count) {
  const int64_t size = total == 0 ? 0 : std::ssize(tensor) / total;
  return {tensor.begin() + first * size, tensor.begin() + (first + count) * size};
}

TEST_P(RandomData, AwkwardHeadSizes) {
  const Lengths sizes = {{1, 1},     {2, 3},   {7, 9},     {17, 15},   {33, 64},
                         {64, 64},   {80, 80}, {127, 129}, {128, 128}, {192, 128},
                         {256, 256}, {575, 1}, {576, 512}, {8, 576}};
  for (const auto& [key_dim, value_dim] : sizes) {
    Problem problem = MakeProblem(DType::kF32, key_dim, {{37, 101}, {70, 70}}, 4, 2);
    problem.value_dim = value_dim;
    problem.v_in_k = key_dim == 576;
    problem.rules.causal = true;
    ExpectMatches(problem, 3);
  }
}

TEST_P(RandomData, LengthsAroundTileEdges) {
  Lengths lengths;
  for (const int32_t edge : {16, 48, 64, 96, 128, 192, 256, 384}) {
    lengths.insert(lengths.end(), {{edge - 1, edge + 1}, {edge, edge}, {edge + 1, edge - 1}});
  }
  for (const int32_t dim : {64, 128}) {
    Problem problem = MakeProblem(DType::kF32, dim, lengths);
    problem.rules.causal = dim == 128;
    ExpectMatches(problem, 5);
    problem.rules.causal = dim == 64;
    ExpectMatches(problem, 5);
  }
}

TEST_P(RandomData, HeadGroups) {
  for (const auto& [q_heads, kv_heads] : Lengths{{7, 7}, {14, 2}, {65, 1}, {400, 1}}) {
    Problem problem = MakeProblem(DType::kF32, 64, {{1, 70}, {5, 9}}, q_heads, kv_heads);
    problem.rules.causal = true;
    for (int32_t head = 0; head < q_heads; ++head) problem.sinks.push_back(std::sin(head));
    ExpectMatches(problem);
  }
}

// With this many queries, a kernel may leave a group that does not divide its rows unfolded.
TEST_P(RandomData, OddGroupOfManyQueries) {
  const Problem problem = MakeProblem(DType::kBF16, 128, {{2100, 20}}, 6, 2);
  if (!Supports(problem)) return;
  Sample sample(problem, 0);
  Run(sample);
  EXPECT_OK(reference::Compare(sample, 7));
}

TEST_P(RandomData, ScalesOfEverySign) {
  for (const float scale : {0.0F, -0.1F, 1e-35F, 0.5F}) {
    Problem problem = MakeProblem(DType::kF32, 64, {{50, 300}});
    problem.rules.causal = true;
    problem.scale = scale;
    ExpectMatches(problem);
  }
}

TEST_P(RandomData, AlibiFarFromTheKeys) {
  Problem problem = MakeProblem(DType::kF32, 64, {{20, 200}}, 2, 1);
  problem.alibi_slopes = {0.3F, 0.01F};
  problem.sequences[0].query_position = 1'000'000;
  ExpectMatches(problem);
}

TEST_P(RandomData, SeededBatches) {
  for (uint32_t seed = 0; seed < 48; ++seed) {
    std::mt19937 random(seed);
    // Half of the batches have the head sizes that specialised kernels take.
    const bool common = seed % 2 == 0;
    const auto dim = [&] {
      return static_cast<int32_t>(common ? 64 << (seed / 2 % 2) : 1 + random() % 150);
    };
    const int32_t key_dim = dim();
    const int32_t value_dim = dim();
    const Problem problem = RandomProblem(kTypes[seed % 3], key_dim, value_dim, common, random);
    if (!Supports(problem)) continue;
    Sample sample(problem, seed);
    Run(sample, scheduler::kMappings[seed % scheduler::kMappings.size()]);
    EXPECT_OK(reference::Compare(sample)) << "seed " << seed;
  }
}

// More items than any device has workers, of mixed lengths, so that each worker takes several.
TEST_P(RandomData, ManyItemsAWorker) {
  Lengths lengths;
  for (int32_t i = 0; i < 200; ++i) lengths.emplace_back(1 + i % 3, i * 37 % 700 * (i % 4) / 3);
  for (const int32_t dim : {64, 128}) {
    ExpectMatches(MakeProblem(DType::kF32, dim, lengths, 4, 2), 3);
  }
}

// Too few rows to fill a GPU, so a kernel that can folds the group into its tiles and splits the
// keys.
TEST_P(RandomData, TurnsOnLongHistories) {
  const Lengths dims_and_groups = {{64, 8}, {80, 7}, {128, 4}, {128, 48}, {160, 5}, {256, 8}};
  int round = 0;
  for (const auto& [dim, group] : dims_and_groups) {
    for (const int32_t page_size : {0, 1, 16}) {
      Problem problem =
          MakeProblem(kTypes[1 + round % 2], dim, {{41, 2100}, {1, 900}, {9, 9}}, group);
      problem.rules.causal = true;
      for (int32_t head = 0; head < group; ++head) {
        if (round % 2 == 0) problem.sinks.push_back(5 * std::sin(head));
        if (round % 4 == 1) problem.alibi_slopes.push_back(0.002F * static_cast<float>(head));
      }
      if (round % 5 == 2) problem.rules.window_left = 1500;
      if (round % 7 == 3) reference::AddMask(problem, 5);
      const auto cache = page_size == 16 && group < 7 ? std::optional(DType::kFp8) : std::nullopt;
      if (page_size > 0) reference::UsePages(problem, page_size, cache);
      if (!Supports(problem)) continue;
      Sample sample(problem, round++);
      Run(sample);
      EXPECT_OK(reference::Compare(sample, 8)) << "D = " << dim << ", pages of " << page_size;
    }
  }
}

TEST_P(RandomData, LongSequence) {
  Problem problem = MakeProblem(DType::kF32, 64, {{4, 140'000}});
  ExpectMatches(problem);
  problem = MakeProblem(DType::kF16, 128, {{2, 66'000}, {1, 300}});
  problem.v_in_k = true;
  ExpectMatches(problem);
}

// A bias in a sum grows with its length, and f16's tolerance is the first that it breaks.
TEST_P(RandomData, MillionKeys) {
  constexpr int32_t kKeys = 1 << 20;
  Sample sample(MakeProblem(DType::kF16, 64, {{1, kKeys / 16}}), 0);
  sample.problem = MakeProblem(DType::kF16, 64, {{1, kKeys}});
  sample.problem.v_in_k = true;
  if (!Supports(sample.problem)) return;
  const size_t block = sample.k.size();
  sample.k.resize(16 * block);
  for (size_t i = block; i < sample.k.size(); ++i) sample.k[i] = sample.k[i - block];
  // One late key that outweighs any before it, so that the earlier sums have to be rescaled.
  for (int d = 0; d < 64; ++d) {
    StoreElement(DType::kF16, sample.k.data(), int64_t{kKeys - 70'000} * 64 + d,
                 1.5F * LoadElement(DType::kF16, sample.q.data(), d));
  }
  Run(sample);
  EXPECT_OK(reference::Compare(sample));

  // A large batch leaves such keys in one item.
  const Target& target = GetParam();
  if (target.route != Target::Route::kDirect || target.kernel->for_decode()) return;
  Tiling whole = target.kernel->TilingFor(sample.problem);
  if (std::exchange(whole.split_keys, 0) == 0) return;
  const Plan plan = scheduler::MakePlan(sample.problem, target.backend->device.topology, whole,
                                        scheduler::Mapping::kAuto);
  const Pass pass{target.kernel, &plan};
  ASSERT_OK(RunPasses(sample, {&pass, 1}));
  EXPECT_OK(reference::Compare(sample));
}

// Scores that rise along the keys make the running maximum move in every tile.
TEST_P(RandomData, RisingScores) {
  InEachType(MakeProblem(DType::kF32, 128, {{70, 1000}}), [&](Sample& sample) {
    const DType dtype = sample.problem.dtype;
    for (int64_t row = 0; row < 70; ++row) {
      StoreElement(dtype, sample.q.data(), row * 128, static_cast<float>(row % 7));
    }
    for (int64_t key = 0; key < 1000; ++key) {
      StoreElement(dtype, sample.k.data(), key * 128, static_cast<float>(key - 1000) / 8);
    }
    Run(sample);
    EXPECT_OK(reference::Compare(sample));
  });
}

// The maximum moves by a little thousands of times, so a bias in rescaling the sums would compound.
TEST_P(RandomData, SlowlyRisingScores) {
  constexpr int32_t kKeys = 1 << 19;
  constexpr double kSlope = 1e-6;
  Problem problem = MakeProblem(DType::kBF16, 8, {{1, kKeys}});
  problem.v_in_k = true;
  problem.scale = 0;
  problem.alibi_slopes = {kSlope};
  if (!Supports(problem)) return;
  Sample sample(problem, 0);
  Run(sample);
  EXPECT_NEAR(sample.lse[0], std::log(std::expm1(-kSlope * kKeys) / std::expm1(-kSlope)), 1e-2);
}

TEST_P(RandomData, NaNStaysInItsSequence) {
  const Lengths lengths(300, {3, 10});
  InEachType(MakeProblem(DType::kF32, 64, lengths), [&](Sample& sample) {
    Run(sample);
    const Sample clean = sample;
    for (std::vector<uint8_t>* tensor : {&sample.q, &sample.k, &sample.v}) {
      const int64_t size = std::ssize(*tensor) / 300;
      for (int i = 0; i < 300; i += 2) std::fill_n(tensor->begin() + i * size, size, 0xff);
    }
    Run(sample);
    for (int i = 1; i < 300; i += 2) {
      ASSERT_EQ(Rows(sample.out, 300, i, 1), Rows(clean.out, 300, i, 1)) << "sequence " << i;
    }
    EXPECT_TRUE(std::isnan(LoadElement(sample.problem.dtype, sample.out.data(), 0)));
  });
}

// A short sequence fills only some of a tile, and the rest may hold what a longer one left there.
TEST_P(RandomData, NaNStaysOutOfLaterTiles) {
  constexpr int32_t kEach = 200;
  Lengths lengths(kEach, {1, 512});
  for (int32_t i = 0; i < kEach; ++i) lengths.emplace_back(1, 1 + i % 127);
  for (const auto& [dtype, dim] :
       {std::pair{DType::kBF16, 64}, {DType::kBF16, 128}, {DType::kF32, 128}}) {
    const Problem problem = MakeProblem(dtype, dim, lengths);
    if (!Supports(problem)) continue;
    Sample sample(problem, 0);
    Run(sample);
    const std::vector<uint8_t> clean = Rows(sample.out, 2, 1, 1);
    for (std::vector<uint8_t>* tensor : {&sample.k, &sample.v}) {
      std::fill_n(tensor->begin(), int64_t{kEach} * 512 * dim * SizeOf(dtype), 0xff);
    }
    Run(sample);
    EXPECT_EQ(Rows(sample.out, 2, 1, 1), clean) << "D = " << dim;
  }
}

TEST_P(RandomData, KeysInPartsMergeToTheWhole) {
  constexpr int32_t kKeys = 400;
  std::vector<Problem> problems(4, MakeProblem(DType::kF32, 64, {{150, kKeys}}, 2, 1));
  problems[0].rules = {.causal = true, .window_left = 2};
  problems[0].sinks = {0, 1};
  problems[1].rules = {.window_left = 100, .window_right = 30};
  problems[2].rules = {.chunk = 90};
  problems[3].alibi_slopes = {0.02F, 0.1F};
  for (const Problem& problem : problems) {
    InEachType(problem, [&](Sample& whole) {
      for (const int32_t parts : {1, 2, 8}) {
        client::Merger merger;
        for (int32_t first = 0; first < kKeys; first += kKeys / parts) {
          Sample part = whole;
          part.problem.sequences[0].keys = kKeys / parts;
          part.problem.sequences[0].key_position = first;
          if (first > 0) part.problem.sinks.clear();
          part.k = Rows(whole.k, kKeys, first, kKeys / parts);
          part.v = Rows(whole.v, kKeys, first, kKeys / parts);
          Run(part);
          v1::AttendResponse result;
          *result.mutable_out() =
              client::MakeTensor(rpc::ToWire(rpc::kDTypes, part.problem.dtype), {150, 2, 64},
                                 {part.out.begin(), part.out.end()});
          *result.mutable_lse() = client::FromFloats(v1::DATA_TYPE_F32, {150, 2}, part.lse);
          ASSERT_OK(merger.Add(result));
        }
        TakeOutputs(merger.Result(), whole);
        EXPECT_OK(reference::Compare(whole, 3)) << parts << " parts";
      }
    });
  }
}

TEST_P(RandomData, BatchInvariantBits) {
  for (const auto& [queries, keys] : Lengths{{1, 19802}, {10, 8300}, {150, 300}}) {
    Problem problem = MakeProblem(DType::kBF16, 64, {{queries, keys}}, 14, 2);
    problem.rules = {.causal = true};
    if (queries > 10) problem.rules.window_left = 111;
    problem.batch_invariant = true;
    if (!Supports(problem)) continue;
    Sample alone(problem, 1);
    Run(alone);
    size_t mapping = 1;
    for (const int32_t neighbours : {9, 10, 700}) {
      Problem batch = problem;
      batch.Append(neighbours, neighbours);
      reference::AddMask(batch, neighbours % 2 == 0 ? 0 : 5);
      ExpectSameBitsIn(batch, alone, scheduler::kMappings[mapping++]);
    }
  }
}

TEST_P(RandomData, CallsAtOnce) {
  std::vector<Sample> samples;
  for (int32_t i = 1; i <= 6; ++i) {
    samples.emplace_back(MakeProblem(DType::kBF16, 128, {{200 * i, 500}}, 8, 8), i);
  }
  if (!Supports(samples[0].problem)) return;
  Run(samples[0]);
  {
    std::vector<std::jthread> threads;
    threads.reserve(samples.size());
    for (Sample& sample : samples) threads.emplace_back([&] { Run(sample); });
  }
  for (const Sample& sample : samples) EXPECT_OK(reference::Compare(sample, 97));
}

TEST_P(RandomData, StoppedRunLeavesTheDeviceUsable) {
  if (GetParam().route == Target::Route::kGrpc) GTEST_SKIP() << "the service tests cover this";
  const Problem problem = MakeProblem(DType::kBF16, 64, {{100, 100}});
  if (!Supports(problem)) return;
  Sample sample(problem, 0);
  const std::stop_source stop;
  stop.request_stop();
  EXPECT_TRUE(absl::IsCancelled(
      RunDirectly(problem, sample.PrepareRun(), scheduler::Mapping::kAuto, stop.get_token())));
  ExpectMatches(problem);
}

}  // namespace
}  // namespace attnd::test
