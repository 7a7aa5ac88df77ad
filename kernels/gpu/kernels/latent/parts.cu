// A block takes a slice at a time: some heads of one part of one token.
#include <algorithm>
#include <cmath>

#include "kernels/api/plan.h"
#include "kernels/api/visibility.h"
#include "kernels/gpu/kernels/latent/launch.h"
#include "kernels/gpu/kernels/portable.cuh"

namespace attnd::gpu {
namespace {

constexpr int kFan = 16;  // Squares are summed in two levels of this many.
constexpr int kThreads = kFan * kFan;

ATTND_SHARED int32_t SliceHeads(const HeadPart& part) { return CeilDiv(2 * kThreads, part.width); }
ATTND_SHARED int32_t SlicesOf(const HeadPart& part) {
  return CeilDiv(part.heads, SliceHeads(part));
}

template <typename T>
__global__ __launch_bounds__(kThreads) void MakeHeadParts(const HeadParts all,
                                                          const int32_t* positions,
                                                          int32_t token_slices) {
  __shared__ float squares[kThreads];
  __shared__ float sums[kFan];
  AwaitPrevious();
  const int thread = threadIdx.x;
  for (int64_t unit = blockIdx.x; unit < int64_t{all.tokens} * token_slices; unit += gridDim.x) {
    const int64_t token = unit / token_slices;
    int32_t slice = unit % token_slices;
    HeadPart part = all.parts[0];
#pragma unroll
    for (int i = 1; i < HeadParts::kCount; ++i) {
      if (slice < SlicesOf(part)) break;
      slice -= SlicesOf(part);
      part = all.parts[i];
    }
    const int32_t first = slice * SliceHeads(part);
    const int32_t heads = Clamp(part.heads - first, 0, SliceHeads(part));
    const T* const from = static_cast<const T*>(part.from.data) + part.from.OffsetOf(token, first);
    T* const to = static_cast<T*>(part.to.data) + part.to.OffsetOf(token, first);

    float factor = 1;
    if (part.norm != nullptr) {
      float square = 0;
      for (int32_t i = thread; i < part.width; i += kThreads) {
        const float element = static_cast<float>(from[i]);
        square += element * element;
      }
      squares[thread] = square;
      __syncthreads();
      if (thread < kFan) {
        float sum = 0;
        for (int i = 0; i < kFan; ++i) sum += squares[i * kFan + thread];
        sums[thread] = sum;
      }
      __syncthreads();
      float total = 0;
      for (const float sum : sums) total += sum;
      factor = 1 / sqrtf(total / part.width + all.rules.norm_epsilon);
    }
    const int32_t position = part.rotates ? positions[token] : 0;
    for (int32_t i = thread; i < heads * part.width; i += kThreads) {
      const int32_t head = i / part.width;
      const int32_t d = i % part.width;
      const auto element = [&](int32_t index) {
        return static_cast<float>(from[head * part.from.head_pitch + index]);
      };
      float value = part.rotates ? all.rules.Rotated(element, d, position) : element(d);
      if (part.norm != nullptr) value = value * factor * part.norm[d];
      to[head * part.to.head_pitch + d] = static_cast<T>(value);
    }
  }
}

template <typename T>
Error LaunchType(const HeadParts& all, const int32_t* positions, StreamHandle stream) {
  int32_t slices = 0;
  for (const HeadPart& part : all.parts) slices += SlicesOf(part);
  const int64_t blocks = std::min(int64_t{all.tokens} * slices, kMostBlocks / 2);
  return LaunchOverlapped<MakeHeadParts<T>>(blocks, kThreads, stream, all, positions, slices);
}

}  // namespace

Error LaunchHeadParts(const HeadParts& parts, const int32_t* positions, StreamHandle stream) {
  if (parts.dtype == DType::kF32) return LaunchType<float>(parts, positions, stream);
  if (parts.dtype == DType::kF16) return LaunchType<Half>(parts, positions, stream);
  return LaunchType<BFloat>(parts, positions, stream);
}

}  // namespace attnd::gpu
