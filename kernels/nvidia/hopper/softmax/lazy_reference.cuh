// A row's reference is the score that is subtracted before exponentiating, in place of the exact
// running maximum. It moves seldom, so most tiles need no maximum across threads and no rescaling.
#pragma once

#include <type_traits>

#include <cuda_fp16.h>

namespace attnd::hopper {

// A reference moves only when a score passes the one that set it by a factor of 2 to this power.
inline constexpr float kReferenceSlack = 8;

// The power of 2 by which probabilities are made smaller. In bf16 they are kept at most 1, since
// bf16 values reach f32's limit. f16 values are too small to overflow a sum, and f16 probabilities
// need the range.
template <typename T>
__host__ __device__ constexpr float HeadroomOf(float slack) {
  return std::is_same_v<T, __half> ? 0 : slack;
}

}  // namespace attnd::hopper
