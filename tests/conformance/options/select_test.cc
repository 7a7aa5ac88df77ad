// Select, on every device.
#include "kernels/reference/select.h"

#include <cmath>
#include <numeric>

#include "kernels/api/elements.h"
#include "kernels/reference/run.h"
#include "tests/conformance/brief_turn.h"
#include "tests/conformance/options/problems.h"

namespace attnd::test {
namespace {

using reference::SelectSample;
using Entries = std::vector<int32_t>;

Problem IndexProblem(DType dtype, int32_t dim, const Lengths& lengths, int32_t heads,
                     const CacheForm& cache = kPlainPages) {
  Problem problem = GroupedProblem(dtype, dim, lengths, heads, 1, cache);
  problem.v_in_k = true;
  problem.value_scales = problem.key_scales;
  return problem;
}

// With their rules, in two caches, and at no negative position.
void TakeSequencesOf(const Problem& drawn, Problem& problem, std::mt19937& random) {
  problem.rules = drawn.rules;
  problem.sequences = drawn.sequences;
  for (Sequence& sequence : problem.sequences) {
    sequence.query_position += std::abs(sequence.key_position) - sequence.key_position;
    sequence.key_position = std::abs(sequence.key_position);
    sequence.cache = static_cast<int64_t>(random() % 2);
  }
}

class Selects : public Conformance {
 protected:
  Device& device() {
    MarkRun();
    return *GetParam().backend->runtime;
  }

  void ExpectRight(const Problem& problem, const Selector& selector, int query_step = 1) {
    SCOPED_TRACE(testing::Message() << NameOf(problem.dtype) << " on " << NameOf(problem.kv_dtype())
                                    << ", " << problem.q_heads << " heads of " << problem.key_dim
                                    << ", " << selector.count << " blocks of " << selector.block);
    SelectSample sample(problem, selector, problem.key_rows());
    sample.keys.appended = 2;
    ASSERT_OK(reference::RunOn(device(), sample));
    EXPECT_OK(reference::Compare(sample, query_step));
  }

  // One query, whose heads are all 1 or all -1 as `signs` says, and keys whose elements are key(j).
  void ExpectChosen(DType dtype, int32_t keys, const Values& key, const std::vector<float>& signs,
                    const std::vector<float>& weights, const Selector& selector,
                    const Entries& expected) {
    SelectSample sample(IndexProblem(dtype, 128, {{1, keys}}, std::ssize(signs)), selector, 0);
    Set(sample.keys, [&](int64_t head) { return signs[head]; }, key, key);
    sample.weights = weights;
    ASSERT_OK(reference::RunOn(device(), sample));
    EXPECT_EQ(sample.indices, expected) << NameOf(dtype);
    EXPECT_OK(reference::Compare(sample));
  }
};

// A CPU selects with its best bf16 instructions, so the model of AMX is one more device.
std::vector<Target> SelectTargets() {
  std::vector<Target> targets = DeviceTargets();
  for (const Target& target : DirectTargets()) {
    if (target.kernel->name() == "modelled-amx-bf16") targets.push_back(target);
  }
  return targets;
}

INSTANTIATE_TEST_SUITE_P(On, Selects, testing::ValuesIn(SelectTargets()),
                         testing::PrintToStringParamName());

Values KeysOf(std::vector<float> keys) {
  return [keys = std::move(keys)](int64_t key) { return keys[key]; };
}

// The scores are as 3, -4, 1, 0, -2 and 2. Without the relu, the negative keys would win.
TEST_P(Selects, WeighRectifiedProducts) {
  const Values keys = KeysOf({3, -2, 1, 0, -1, 2});
  for (const DType dtype : kTypes) {
    ExpectChosen(dtype, 6, keys, {1, -1}, {1, -2}, {2}, {0, 5});
    ExpectChosen(dtype, 6, keys, {1, -1}, {1, -2}, {5}, {0, 2, 3, 4, 5});
    ExpectChosen(dtype, 6, keys, {1, -1}, {1, 2}, {2}, {0, 1});
    ExpectChosen(dtype, 6, keys, {1, -1}, {1, 2}, {8}, {0, 1, 2, 3, 4, 5, -1, -1});
  }
}

// The first head's blocks score as 3, 1, 5 and -4, and the second's as 2, 0, -2 and 4.
TEST_P(Selects, ScoreABlockByItsBestKey) {
  const Values keys = KeysOf({3, -2, 1, 0, 5, 2, -4});
  for (const DType dtype : kTypes) {
    ExpectChosen(dtype, 7, keys, {1, -1}, {}, {2, 2}, {0, 2, 0, 3});
    ExpectChosen(dtype, 7, keys, {1, -1}, {}, {2, 2, 1}, {2, 3, 0, 3});
    ExpectChosen(dtype, 7, keys, {1, -1}, {}, {1, 2, 3}, {1, 1});
  }
}

// Every third key has the best score, far more of them than a worker or a tile takes.
TEST_P(Selects, BreakTiesByPosition) {
  Entries thirds(700);
  for (size_t i = 0; i < thirds.size(); ++i) thirds[i] = static_cast<int32_t>(3 * i + 2);
  Entries first(700);
  std::iota(first.begin(), first.end(), 0);
  const Values keys = [](int64_t key) { return Index(key % 3); };
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    ExpectChosen(dtype, 9000, keys, {1}, {0.3F}, {700}, thirds);
    ExpectChosen(dtype, 9000, keys, {1}, {}, {700, 3}, first);
    // Zeros of both signs are equal.
    ExpectChosen(
        dtype, 1500, [](int64_t key) { return key % 2 == 0 ? -0.0F : 0; }, {1}, {}, {700, 1},
        first);
    ExpectChosen(dtype, 1500, keys, {-1}, {-1}, {700}, first);
  }
}

TEST_P(Selects, CountNaNAsInfinity) {
  const Values keys = KeysOf({1, INFINITY, 9, -NAN, 2, -INFINITY, NAN, 3});
  for (const DType dtype : kTypes) {
    ExpectChosen(dtype, 8, keys, {1}, {1}, {2}, {1, 3});
    ExpectChosen(dtype, 8, keys, {1}, {-1}, {3}, {3, 5, 6});
    ExpectChosen(dtype, 8, keys, {1}, {-1}, {8}, {0, 1, 2, 3, 4, 5, 6, 7});
    ExpectChosen(dtype, 8, keys, {1}, {}, {3, 2}, {0, 1, 3});
    ExpectChosen(dtype, 8, keys, {1}, {}, {8, 1}, {0, 1, 2, 3, 4, 5, 6, 7});
  }
}

TEST_P(Selects, EachCacheUnderEachQueryType) {
  const Lengths lengths = {{1, 300}, {2, 17}, {0, 9}, {11, 70}, {1, 0}};
  for (const DType dtype : kTypes) {
    int32_t heads = 32;
    for (const CacheForm& cache : std::span(kCacheForms).subspan(1)) {
      ExpectRight(IndexProblem(dtype, 128, lengths, heads = 96 - heads, cache), {40}, 5);
      ExpectRight(IndexProblem(dtype, 128, lengths, 4, cache), {3, 16, 1}, 2);
    }
    ExpectRight(MlaProblem(dtype, lengths, 2, kRecords), {40}, 5);
  }
}

TEST_P(Selects, SeededBatches) {
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const auto from_one_to = [&](int32_t most) {
      return static_cast<int32_t>(1 + random() % most);
    };
    const int32_t dim = seed % 2 == 0 ? 128 : from_one_to(seed % 8 == 1 ? kMaxHeadDim : 70);
    const DType dtype = kTypes[std::min<uint32_t>(seed % 5, 2)];
    const Problem drawn = RandomProblem(dtype, dim, dim, true, random, {.most_queries = 40});
    Problem problem =
        IndexProblem(dtype, dim, {}, from_one_to(dim < 20 ? 700 : 9), kCacheForms[from_one_to(5)]);
    TakeSequencesOf(drawn, problem, random);
    if (seed % 7 == 0) problem.scale = -problem.scale;
    const int32_t block = seed % 3 == 0 ? from_one_to(40) : 0;
    ExpectRight(problem,
                {from_one_to(block == 0 ? 100 : 6), block, block == 0 ? 0 : from_one_to(3) - 1}, 7);
  }
}

TEST_P(Selects, LongSequences) {
  ExpectRight(IndexProblem(DType::kBF16, 128, {{1, 5000}, {1, 2000}}, 32, kFp8ByToken), {2048});
  ExpectRight(IndexProblem(DType::kBF16, 16, {{2, 70'000}, {1, 90}}, 2), {2048});
  ExpectRight(IndexProblem(DType::kF16, 16, {{1, 20'000}}, 2), {15'000});
  ExpectRight(IndexProblem(DType::kBF16, 32, {{1, 20'000}}, 4), {16, 128, 2});
  ExpectRight(IndexProblem(DType::kF32, 8, {{2, 9000}}, 2), {2, 1000});
  ExpectRight(IndexProblem(DType::kBF16, 128, {{150, 700}}, 32), {256}, 37);
}

// Heads and blocks of the sizes that tensor cores take, with padding, masks and several tiles.
TEST_P(Selects, SeededBatchesOfRoundSizes) {
  for (uint32_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const int32_t dim = std::array{128, 64, 80}[seed % 3];
    const DType dtype = seed % 4 == 0 ? DType::kF16 : DType::kBF16;
    const int32_t block = seed % 2 == 0 ? 0 : std::array{16, 48, 320}[seed / 4];
    const Problem drawn = RandomProblem(dtype, dim, dim, true, random, {.most_queries = 20});
    Problem problem = IndexProblem(dtype, dim, {}, std::array{64, 33, 3, 20, 7}[seed % 5],
                                   kCacheForms[1 + (seed + seed / 5) % 5]);
    TakeSequencesOf(drawn, problem, random);
    ExpectRight(problem, block == 0 ? Selector{30} : Selector{2, block, 1}, 3);
  }
}

// A GPU's scratch holds fewer scores than these, and must serve several times.
TEST_P(Selects, ManyTilesOfScores) {
  if (!GetParam().backend->device.is_gpu()) return;
  ExpectRight(IndexProblem(DType::kBF16, 64, {{300, 120'000}}, 2, kFp8ByToken), {2048}, 37);
}

// Each key beats all that came before it, which is the most work for a running choice.
TEST_P(Selects, RisingScores) {
  Entries last(300);
  std::iota(last.begin(), last.end(), 5700);
  ExpectChosen(DType::kF32, 6000, Index, {1}, {1}, {300}, last);
}

TEST_P(Selects, StopAndPause) {
  SelectSample whole(IndexProblem(DType::kBF16, 64, {{20, 1500}}, 16), {100}, 0);
  SelectSample cut = whole;
  ASSERT_OK(reference::RunOn(device(), whole, {.high_priority = true}));
  const std::stop_source stop;
  stop.request_stop();
  EXPECT_TRUE(absl::IsCancelled(reference::RunOn(device(), cut, {stop.get_token()})));
  BriefTurn turn;
  ASSERT_OK(reference::RunOn(device(), cut, turn.control()));
  EXPECT_GT(turn.turns(), GetParam().backend->device.is_gpu() ? 0 : 1);
  EXPECT_FALSE(turn.held());
  EXPECT_EQ(cut.indices, whole.indices);
}

// Both operations are in flight together, and the lists never visit the host.
TEST_P(Selects, FeedAttentionOnTheDevice) {
  const Lengths lengths = {{1, 300}, {2, 20}};
  for (const Selector& selector : {Selector{70}, Selector{3, 16, 1}}) {
    const bool blocks = selector.block > 0;
    SelectSample index(IndexProblem(DType::kBF16, 128, lengths, blocks ? 2 : 32, kFp8ByToken),
                       selector, 1);
    Sample sample(blocks ? GroupedProblem(DType::kBF16, 128, lengths, 8, 2, kPlainPages)
                         : MlaProblem(DType::kBF16, lengths, 16, kRecords),
                  2);
    Problem& problem = sample.problem;
    problem.lists = selector.ListsFor(index.keys.problem);
    reference::DeviceCopies copies(device());
    const auto bytes_of = [](auto& elements) {
      return std::span(reinterpret_cast<uint8_t*>(elements.data()),
                       elements.size() * sizeof(elements[0]));
    };

    SelectOp select = index.PrepareRun();
    const std::vector<CacheLayer> index_caches = copies.Upload(index.keys.pages.before).value();
    select.tensors.caches = index_caches;
    select.tensors.memory = Memory::kDevice;
    select.tensors.q = copies.Upload(index.keys.q).value();
    if (!blocks)
      select.own.weights = static_cast<float*>(copies.Upload(bytes_of(index.weights)).value());
    select.own.indices = static_cast<int32_t*>(copies.Upload(bytes_of(index.indices)).value());
    select.own.indices_memory = Memory::kDevice;

    Tensors tensors = sample.PrepareRun();
    const std::vector<CacheLayer> caches = copies.Upload(sample.pages.before).value();
    tensors.caches = caches;
    tensors.indices = select.own.indices;
    tensors.indices_memory = Memory::kDevice;
    const auto& kernels = GetParam().backend->kernels;
    const auto kernel = std::ranges::find_if(kernels, [&](const auto& each) {
      return each->precision() == Precision::kExact && each->Supports(problem);
    });
    ASSERT_NE(kernel, kernels.end());
    const Plan plan = PlanFor(problem, scheduler::Phase::All(), kernel->get());
    const Pass pass{kernel->get(), &plan};

    const auto first = device().Enqueue(select, {.high_priority = true});
    const auto second =
        device().Enqueue(AttentionOp{&problem, tensors, {&pass, 1}}, {.high_priority = true});
    ASSERT_OK(first->Wait().status());
    ASSERT_OK(second->Wait().status());
    ASSERT_OK(copies.Download(select.own.indices, bytes_of(index.indices)));
    ASSERT_OK(reference::Compare(index));
    sample.indices = index.indices;
    EXPECT_OK(reference::Compare(sample));
  }
}

}  // namespace
}  // namespace attnd::test
