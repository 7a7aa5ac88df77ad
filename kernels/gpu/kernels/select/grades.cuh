// How the kernels that score write their results.
#pragma once

#include <cstring>

#include "kernels/gpu/kernels/portable.cuh"
#include "kernels/gpu/kernels/select/launch.h"

namespace attnd::gpu {

inline constexpr uint32_t kHiddenGrade = 0;
inline constexpr uint32_t kGradeOfZero = 0x80000000;
inline constexpr uint32_t kTopGrade = kGradeOfZero + 0x7f800000;  // Of +inf and NaN.

// Both zeros have the same grade, and that of -inf is above kHiddenGrade.
__device__ __forceinline__ uint32_t GradeOf(float score) {
  uint32_t bits = 0;
  memcpy(&bits, &score, sizeof(bits));
  const uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude > kTopGrade - kGradeOfZero) return kTopGrade;
  return bits == magnitude ? kGradeOfZero + magnitude : kGradeOfZero - magnitude;
}

// Stores a key's grade, if `wanted`, and its group's maximum. The whole warp calls it. A group's
// keys are in lanes that lie `Stride` apart.
template <int Stride>
__device__ __forceinline__ void StoreGrade(const ScoreArguments& own, uint64_t index,
                                           uint32_t grade, bool wanted) {
  if (wanted) own.grades[index] = grade;
  if (own.maxima == nullptr) return;
#pragma unroll
  for (int step = Stride; step < Stride * kGradeGroup; step *= 2) {
    const uint32_t other = FromLane(grade, static_cast<int>(threadIdx.x % kWarpLanes) ^ step);
    grade = other > grade ? other : grade;
  }
  if (wanted && index % kGradeGroup == 0) own.maxima[index / kGradeGroup] = grade;
}

}  // namespace attnd::gpu
