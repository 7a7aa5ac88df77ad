// Properties of a problem that the prefill kernels rely on.
#pragma once

#include <algorithm>

#include "kernels/api/problem.h"

namespace attnd::cuda {

inline bool HasAlignedHeads(const Problem& problem) {
  return problem.dtype != DType::kF32 && problem.key_dim % 8 == 0 && problem.value_dim % 8 == 0;
}

// Whether the largest q.k is the largest score, and the scale stays finite and normal in base 2.
inline bool HasPlainScale(const Problem& problem) {
  const auto plain = [&](float factor) {
    return problem.scale * factor > 1e-30F && problem.scale * factor < 1e30F;
  };
  return plain(1) && std::ranges::all_of(problem.key_scales, plain);
}

// Whether a score is only q.k times such a scale.
inline bool HasPlainScores(const Problem& problem) {
  return HasPlainScale(problem) && !problem.softcap && problem.alibi_slopes.empty();
}

}  // namespace attnd::cuda
