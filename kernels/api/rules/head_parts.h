// The two kinds of work that a fused MLA layer adds to projections and attention. They are plain
// data, which a GPU's kernels take by value, and all that they point to is in the device's memory.
#pragma once

#include <cstdint>

#include "kernels/api/dtype.h"
#include "kernels/api/heads.h"

namespace attnd {

// A run of elements for each token and head. The pitches count elements.
struct HeadRows {
  void* data = nullptr;
  int64_t token_pitch = 0;
  int32_t head_pitch = 0;

  ATTND_SHARED int64_t OffsetOf(int64_t token, int64_t head) const {
    return token * token_pitch + head * head_pitch;
  }
};

// Runs that are normed or rotated as HeadRules says, or else copied.
struct HeadPart {
  HeadRows from;
  HeadRows to;
  int32_t heads = 0;            // With none, there is nothing to do.
  int32_t width = 1;            // At most kMaxHeadDim if it rotates.
  const float* norm = nullptr;  // [width], or null. With it, there is one head.
  bool rotates = false;         // Only without a norm.
};

// Parts that do not depend on each other.
struct HeadParts {
  static constexpr int kCount = 3;

  HeadPart parts[kCount];  // NOLINT(modernize-avoid-c-arrays): device code reads it.
  HeadRules rules;         // Its norms are not read.
  DType dtype = DType::kF32;
  int32_t tokens = 1;
};

// y[token, head] = weight[head] · x[token, head], summed in f32 and rounded once. Both sizes are at
// most kMaxHeadDim.
struct HeadProduct {
  HeadRows x;
  HeadRows y;
  const void* weight = nullptr;  // [heads, outputs, inputs]
  DType dtype = DType::kF32;
  int32_t tokens = 1;
  int32_t heads = 1;
  int32_t inputs = 1;
  int32_t outputs = 1;
};

}  // namespace attnd
