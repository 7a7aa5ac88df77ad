// What the kernels of Select are given. One kernel scores the candidates of each list, and a second
// chooses among them. Between the two a score is a grade: an integer in the same order, which is 0
// for a hidden candidate.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/api/executor.h"
#include "kernels/api/select.h"
#include "kernels/gpu/kernels/launch.h"

namespace attnd::gpu {

// A list's grades start at a multiple of this, and are padded to one with zeros.
inline constexpr int kGradePadding = 64;
// So many neighbouring grades have one maximum.
inline constexpr int kGradeGroup = 8;
// The keys that a block scores at once.
inline constexpr int kScoreStep = 256;

// Some queries of one sequence against some of the keys that they see.
struct alignas(16) ScoreItem {
  Sequence sequence;
  int64_t first_grade;  // Of its first list.
  int32_t pitch;        // From one list's grades to the next's.
  int32_t first_query;
  int32_t queries;
  KeyRange keys;      // No others may be read.
  int32_t first_key;  // Where its steps start, a multiple of kScoreStep from `origin`.
  int32_t origin;     // Where candidate 0 starts, which for a block may be before key 0.
  int32_t next;       // The next item of the same block, or 0 for none.

  ATTND_SHARED uint32_t FromOrigin(int32_t key) const {
    return static_cast<uint32_t>(key) - static_cast<uint32_t>(origin);
  }
};

// Where the grades of one query's lists are.
struct alignas(16) GradedQuery {
  int64_t first_grade;
  int32_t pitch;
  int32_t first_entry;  // What candidate 0 is called in a list.
  KeyRange candidates;  // Those outside it are hidden.
  KeyRange local;       // The candidates that score +inf, unless they are hidden.
};

// A GPU finds its copies of these by their bytes.
static_assert(std::has_unique_object_representations_v<ScoreItem> &&
              std::has_unique_object_representations_v<GradedQuery>);

// Passed by value, beside Arguments.
struct ScoreArguments {
  const ScoreItem* items;  // Block i starts with item i.
  const float* weights;
  int32_t block;  // As in Selector.
  // For keys, the kernel writes all of an item's grades, and their padding. For blocks, they start
  // as zeros, and it raises them.
  uint32_t* grades;
  uint32_t* maxima;  // Of each group of grades. Null for blocks, and where no list needs them.
};

struct ChooseArguments {
  const GradedQuery* queries;
  int32_t lists_per_query;
  int32_t count;
  uint32_t* grades;
  const uint32_t* maxima;
  int32_t* indices;  // Of the first query.
};

// How a kernel wants its work cut. The times are those of one block, among others that fill the
// GPU.
struct ScoreTiling {
  int32_t queries;  // The most in an item.
  int32_t blocks_per_multiprocessor;
  Seconds start;       // Of an item.
  Seconds least_step;  // A step takes the longer of this and its queries' time.
  Seconds query_step;
};

// A kernel that scores. The bits of a score depend on nothing but its query and its key.
struct ScoreSpec {
  bool (*runs_on)(const DeviceProperties& device);
  // The answer must not depend on the sequences.
  bool (*supports)(const Problem& problem, const Selector& selector);
  ScoreTiling (*tiling)(const Problem& problem, const Selector& selector);
  Error (*launch)(const Arguments& arguments, const ScoreArguments& own, uint32_t blocks,
                  StreamHandle stream);
};

// It takes every problem.
ScoreSpec GeneralScoreKernel();

// Whether choosing among so many keys is quicker with their groups' maxima.
bool WantsMaxima(int32_t count, int32_t candidates);

// Writes at least one list.
Error LaunchChoose(const ChooseArguments& arguments, uint32_t lists, StreamHandle stream);

}  // namespace attnd::gpu
