// How the prefill kernels want a problem cut. Pure functions.
#pragma once

#include <algorithm>

#include "kernels/api/plan.h"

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
