// How the prefill kernels want a problem cut. Pure functions.
#pragma once

#include <algorithm>

#include "kernels/api/plan.h"
#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/tensor_map.h"

namespace attnd::hopper {

// The most keys that one query sees by position.
inline int64_t WidestView(const Problem& problem) {
  const PositionRules& rules = problem.rules;
  int64_t keys = std::min(rules.chunk.value_or(kMaxTokens), kMaxTokens);
  if (rules.window_left && (rules.causal || rules.window_right)) {
    const int64_t right = rules.causal ? 0 : *rules.window_right;
    keys = std::min(keys, std::min(*rules.window_left, keys) + std::min(right, keys) + 1);
  }
  return keys;
}

// The rows that read one KV head of a sequence.
inline int64_t RowsOf(const Problem& problem, const Sequence& sequence) {
  return int64_t{sequence.queries} * problem.group_size();
}

inline constexpr int kNarrowKeys = 96;

// Whether an item of `rows` needs no more narrow tiles than wide ones, as in a narrow window or a
// short prompt.
inline bool SuitsNarrowTiles(const Problem& problem, int32_t rows) {
  int64_t keys = WidestView(problem) + CeilDiv(rows, problem.group_size()) + kPageBoxRows;
  if (!problem.batch_invariant && !problem.sequences.empty()) {
    keys = std::min<int64_t>(keys, std::ranges::max(problem.sequences, {}, &Sequence::keys).keys);
  }
  return CeilDiv<int64_t>(keys, kNarrowKeys) == CeilDiv<int64_t>(keys, 128);
}

// At D = 64 a tile's softmax takes longer than its two products, and a third warpgroup keeps the
// tensor cores busier. Its 192 rows take 4/3 the time of 128, which pays if they are mostly filled.
inline bool SuitsThreeConsumers(const Problem& problem) {
  double saved = 0;
  for (const Sequence& sequence : problem.sequences) {
    const int64_t rows = RowsOf(problem, sequence);
    const int64_t keys = std::min<int64_t>(sequence.keys, WidestView(problem) + sequence.queries);
    saved +=
        static_cast<double>(3 * CeilDiv<int64_t>(rows, 128) - 4 * CeilDiv<int64_t>(rows, 192)) *
        static_cast<double>(keys);
  }
  return problem.batch_invariant || saved >= 0;
}

// Rows of pages that TMA cannot load come a third slower. Copying them together first pays once
// they are read by some 8 rows for each element of a key, unless the copy would be large.
inline bool IsWorthCopying(const Problem& problem) {
  constexpr int64_t kMostBytes = 512 << 20;
  constexpr int64_t kTile = cuda::Packed::kKeys;
  if (problem.page_size % kPageBoxRows == 0 || problem.batch_invariant) return false;
  int64_t keys = 0;  // Of the copy, in which a sequence has whole tiles.
  double reads = 0;
  for (const Sequence& sequence : problem.sequences) {
    const int64_t view = std::min<int64_t>(sequence.keys, WidestView(problem));
    keys +=
        RoundUp<int64_t>(std::min<int64_t>(sequence.keys, view + sequence.queries + kTile), kTile);
    reads += static_cast<double>(RowsOf(problem, sequence)) * static_cast<double>(view);
  }
  return reads >= 8.0 * static_cast<double>(keys * problem.key_dim) &&
         keys * problem.kv_heads * 2 * (problem.key_dim + problem.value_dim) <= kMostBytes;
}

// Folding a group into the rows fills them with fewer queries, whose windows then overlap more. It
// loses only where the group does not divide the rows, and every sequence fills many tiles anyway.
inline Tiling PrefillTiling(const Problem& problem, int32_t rows, int32_t keys) {
  const int32_t many = 16 * rows;
  const auto is_short = [&](const Sequence& sequence) { return sequence.queries < many; };
  const bool folds = rows % problem.group_size() == 0 || problem.batch_invariant ||
                     WidestView(problem) < many || std::ranges::any_of(problem.sequences, is_short);
  return {
      .rows = rows, .keys = keys, .row_step = rows, .fold_heads = folds, .split_keys = 2 * keys};
}

}  // namespace attnd::hopper
