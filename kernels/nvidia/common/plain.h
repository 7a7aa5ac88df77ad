// Properties of a problem that the prefill kernels rely on.
#pragma once

#include "kernels/api/problem.h"

namespace attnd::cuda {

inline bool HasAlignedHeads(const Problem& problem) {
  return problem.dtype != DType::kF32 && problem.key_dim % 8 == 0 && problem.value_dim % 8 == 0;
}

// Whether a score is only q.k times a plain scale.
inline bool HasPlainScores(const Problem& problem) {
  return HasPlainScale(problem) && !problem.softcap && problem.alibi_slopes.empty() &&
         !problem.bias;
}

}  // namespace attnd::cuda
