// Index lists. In every random sample, the keys that no list names are NaN.
#include <algorithm>
#include <cmath>
#include <limits>

#include <gmock/gmock.h>

#include "tests/conformance/brief_turn.h"
#include "tests/conformance/options/problems.h"

namespace attnd::test {
namespace {

class Lists : public OptionTest {};
INSTANTIATE_TEST_SUITE_P(On, Lists, testing::ValuesIn(OptionTargets()),
                         testing::PrintToStringParamName());

class DirectLists : public OptionTest {};
INSTANTIATE_TEST_SUITE_P(On, DirectLists, testing::ValuesIn(OptionTargets(Target::Route::kDirect)),
                         testing::PrintToStringParamName());

// One problem for kernels of grouped heads, and one for those of MLA.
std::array<Problem, 2> BothShapes(const Lengths& lengths, const KeyLists& lists,
                                  const CacheForm& cache = kPlainPages) {
  std::array problems = {GroupedProblem(DType::kBF16, 128, lengths, 4, 1, cache),
                         MlaProblem(DType::kBF16, lengths, 16, cache)};
  for (Problem& problem : problems) problem.lists = lists;
  return problems;
}

// The queries stand at 60 to 63.
TEST_P(Lists, NameTheKeysThatAQuerySees) {
  for (const Problem& problem : BothShapes({{4, 64}}, {.entries = 4})) {
    IfSupported(problem, [&](Sample& sample) {
      Set(sample, All(0), Index, Index);
      sample.indices = {7, 3, 7, -1, -1, -1, -1, -1, 63, 62, 10, -1, 0, 63, -1, 27};
      Run(sample);
      ExpectQueries(sample, {5, 0, 36, 30});
      EXPECT_NEAR(sample.lse[0], std::log(2.0), 1e-2);
      EXPECT_EQ(sample.lse[problem.q_heads], -INFINITY);
    });
  }
}

// The keys stand at 13 to 42, so blocks 1 and 5 are partly there. The causal rule ends the first
// query's last block at 41.
TEST_P(Lists, NameBlocksByPosition) {
  Problem problem = GroupedProblem(DType::kBF16, 128, {{2, 30}}, 2, 2, kContiguous);
  problem.sequences[0].key_position = 13;
  problem.sequences[0].query_position = 41;
  problem.lists = {.entries = 2, .block = 8, .heads = 2};
  IfSupported(problem, [&](Sample& sample) {
    Set(sample, All(0), All(1), [](int64_t vector) { return Index(vector / 2); });
    sample.indices = {1, -1, 5, 5, -1, 5, 3, 2};
    Run(sample);
    ExpectRows(sample, {1, 27.5, 28, 10.5});
  });
}

TEST_P(Lists, EachFormOnEachCache) {
  const std::array<KeyLists, 4> forms = {{{70}, {33, 1, 2}, {5, 16, 2}, {9, 5}}};
  for (size_t i = 0; i < 2 * kCacheForms.size(); ++i) {
    SCOPED_TRACE(i);
    Problem problem =
        GroupedProblem(kTypes[i < 6 ? 2 : i / 2 % 2], std::array{128, 64, 128, 80, 7}[i % 5],
                       {{1, 200}, {3, 40}, {10, 60}, {2, 0}}, 6, 2, kCacheForms[i % 6]);
    problem.lists = forms[i % forms.size()];
    ExpectStepMatches(problem, 2, 2);
  }
}

TEST_P(DirectLists, Mla) {
  const std::array<std::pair<int32_t, CacheForm>, 6> cases = {{{128, kPlainPages},
                                                               {64, kRecords},
                                                               {16, kFixedFp8},
                                                               {32, kFp8ByToken},
                                                               {24, kRecords},
                                                               {16, kContiguous}}};
  for (const auto& [heads, cache] : cases) {
    Problem problem = MlaProblem(DType::kBF16, {{1, 330}, {10, 40}}, heads, cache);
    problem.lists = {.entries = heads > 32 ? 100 : 200};
    if (heads == 64) problem.sinks.assign(heads, 3);
    if (heads == 24) problem.dtype = DType::kF16;
    ExpectStepMatches(problem, 1, 9);
  }
}

TEST_P(DirectLists, LongBlocksForWideGroups) {
  Problem problem = GroupedProblem(DType::kBF16, 128, {{1, 700}, {9, 260}}, 32, 2, kPlainPages);
  problem.lists = {.entries = 3, .block = 128, .heads = 2};
  ExpectStepMatches(problem, 1, 8);
}

// One query leaves workers idle, so its list is split. The second list ends in its first split.
TEST_P(DirectLists, SplitsOfLongLists) {
  for (Problem problem : BothShapes({{1, 1500}}, {.entries = 2048})) {
    problem.sinks.assign(problem.q_heads, 6);
    IfSupported(problem, [&](Sample& sample) {
      for (const int32_t kept : {2048, 40}) {
        std::fill(sample.indices.begin() + kept, sample.indices.end(), -1);
        Run(sample);
        EXPECT_OK(reference::Compare(sample)) << kept;
      }
    });
  }
}

// A GPU's blocks each take several items here, some with no key and some with one tile.
TEST_P(DirectLists, LongPrefillOfMla) {
  if (!GetParam().backend->device.name.starts_with("cuda")) GTEST_SKIP() << "too much work";
  for (const int32_t heads : {64, 128}) {
    Problem problem = MlaProblem(heads == 64 ? DType::kF16 : DType::kBF16,
                                 {{150, 900}, {7, 0}, {140, 100}, {1, 70}}, heads, kPlainPages);
    problem.lists = {.entries = 400};
    reference::AddMask(problem, 30);
    IfSupported(problem, [&](Sample& sample) {
      Run(sample);
      EXPECT_OK(reference::Compare(sample, 13)) << heads;
    });
  }
}

// A window has left the first 4,000 keys behind. Entries may still name them.
TEST_P(DirectLists, KeysMustPassEveryOtherRule) {
  for (Problem problem : BothShapes({{3, 150}}, {.entries = 90})) {
    problem.rules.window_left = 100;
    problem.sequences[0].key_position += 4000;
    problem.sequences[0].query_position += 4000;
    reference::AddMask(problem, 70);
    for (const bool modified : {false, true}) {
      if (modified) {
        problem.softcap = 2;
        problem.alibi_slopes.assign(problem.q_heads, 0.03F);
        reference::AddBias(problem, DType::kF32, {.heads = false});
      }
      IfSupported(problem, [&](Sample& sample) {
        sample.indices[0] = 0;
        sample.indices.back() = 3999;
        Run(sample);
        EXPECT_OK(reference::Compare(sample));
      });
    }
  }
}

TEST_P(DirectLists, OrderRepeatsAndMemoryChangeNoBits) {
  constexpr int32_t kEntries = 300;
  for (const Problem& problem : BothShapes({{2, 400}}, {.entries = kEntries})) {
    IfSupported(problem, [&](Sample& drawn) {
      Run(drawn);
      Sample sorted = drawn;
      for (auto list = sorted.indices.begin(); list != sorted.indices.end(); list += kEntries) {
        std::sort(list, list + kEntries, std::less<uint32_t>());
        std::fill(std::unique(list, list + kEntries), list + kEntries, -1);
      }
      for (const Memory memory : {Memory::kHost, Memory::kDevice}) {
        ASSERT_OK(RunIn(sorted, memory, Memory::kDevice));
        EXPECT_TRUE(sorted.out == drawn.out && sorted.lse == drawn.lse);
        std::reverse(sorted.indices.begin(), sorted.indices.begin() + kEntries);
      }
    });
  }
}

TEST_P(DirectLists, BatchInvariantBits) {
  for (Problem problem : BothShapes({{1, 1}}, {.entries = 4200})) {
    problem.sequences.clear();
    problem.Append(1, problem.v_in_k ? 300 : 4300);
    problem.batch_invariant = true;
    IfSupported(problem, [&](Sample& alone) {
      Run(alone);
      EXPECT_OK(reference::Compare(alone));
      Problem batch = alone.problem;
      batch.Append(9, 9);
      batch.Append(2, 90);
      ExpectSameBitsIn(batch, alone, scheduler::Mapping::kBlockFirst);
    });
  }
}

TEST_P(DirectLists, PiecesChangeNoBits) {
  Problem problem = GroupedProblem(DType::kBF16, 64, {{12, 900}}, 8, 1, kPlainPages);
  problem.lists = {.entries = 800};
  IfSupported(problem, [&](Sample& whole) {
    const Plan plan = PlanFor(whole.problem);
    const std::array passes = {Pass{GetParam().kernel, &plan}};
    Sample cut = whole;
    ASSERT_OK(RunPasses(whole, passes));
    BriefTurn turn;
    ASSERT_OK(RunPasses(cut, passes, turn.control()));
    EXPECT_TRUE(cut.out == whole.out && cut.lse == whole.lse);
  });
}

// Row 0 stands before every key, so it sees none, and row 4 is of a sequence with no keys.
TEST_P(DirectLists, IndexOutOfRangeIsAnError) {
  constexpr int32_t kEntries = 6;
  using Limits = std::numeric_limits<int32_t>;
  const Lengths rows_and_entries = {
      {3, 20}, {2, -2}, {3, Limits::max()}, {0, 2}, {2, Limits::min()}, {4, 0}};
  for (const Problem& problem : BothShapes({{3, 2}, {1, 20}, {1, 0}}, {.entries = kEntries})) {
    IfSupported(problem, [&](Sample& sample) {
      for (size_t i = 0; i < rows_and_entries.size(); ++i) {
        const auto [row, entry] = rows_and_entries[i];
        Sample bad = sample;
        bad.indices[row * kEntries + i] = entry;
        for (const Memory memory : {Memory::kHost, Memory::kDevice}) {
          const absl::Status status = RunIn(bad, i % 2 == 0 ? Memory::kHost : memory, memory);
          EXPECT_TRUE(absl::IsInvalidArgument(status)) << entry << ": " << status;
          EXPECT_THAT(status.message(), testing::HasSubstr("indices"));
        }
      }
      ASSERT_OK(RunIn(sample, Memory::kHost, Memory::kDevice));
      EXPECT_OK(reference::Compare(sample));
    });
  }
}

// Contiguous keys stand at 32 to 71, which are blocks 2 to 4. No window has left earlier ones.
TEST_P(DirectLists, BlockOutOfRangeIsAnError) {
  Problem problem = GroupedProblem(DType::kBF16, 128, {{1, 40}}, 4, 2, kContiguous);
  problem.sequences[0].key_position = 32;
  problem.sequences[0].query_position = 71;
  problem.lists = {.entries = 2, .block = 16, .heads = 2};
  IfSupported(problem, [&](Sample& sample) {
    for (const int32_t entry : {1, 5, (1 << 28) + 2}) {
      sample.indices.back() = entry;
      EXPECT_TRUE(absl::IsInvalidArgument(RunIn(sample, Memory::kHost, Memory::kDevice))) << entry;
    }
  });
}

}  // namespace
}  // namespace attnd::test
