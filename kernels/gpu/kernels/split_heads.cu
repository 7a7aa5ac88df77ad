// A block takes one head of one token at a time.
#include <algorithm>

#include "kernels/api/problem.h"
#include "kernels/gpu/kernels/portable.cuh"
#include "kernels/gpu/kernels/split_heads.h"

namespace attnd::gpu {
namespace {

constexpr int kThreads = 64;

template <typename T>
__global__ __launch_bounds__(kThreads) void SplitHeads(const HeadSplit split) {
  __shared__ float elements[kMaxHeadDim];
  __shared__ float squares[kThreads];
  LetNextStart();
  AwaitPrevious();
  const int thread = threadIdx.x;
  const int dim = split.key_dim;
  const int ruled_heads = split.q_heads + split.kv_heads;
  const int heads = ruled_heads + split.kv_heads;
  const int64_t width = int64_t{ruled_heads} * dim + int64_t{split.kv_heads} * split.value_dim;
  for (int64_t unit = blockIdx.x; unit < int64_t{split.tokens} * heads; unit += gridDim.x) {
    const int64_t token = unit / heads;
    const int head = unit % heads;
    const T* row = static_cast<const T*>(split.qkv) + token * width;
    if (head >= ruled_heads) {
      const int64_t offset = int64_t{head - ruled_heads} * split.value_dim;
      const T* from = row + int64_t{ruled_heads} * dim + offset;
      T* to = static_cast<T*>(split.v) + token * split.kv_heads * split.value_dim + offset;
      for (int i = thread; i < split.value_dim; i += kThreads) to[i] = from[i];
      continue;
    }

    const bool is_query = head < split.q_heads;
    const int32_t position = split.positions ? split.positions[token] : 0;
    float square = 0;
    for (int i = thread; i < dim; i += kThreads) {
      elements[i] = static_cast<float>(row[int64_t{head} * dim + i]);
      square += elements[i] * elements[i];
    }
    squares[thread] = square;
    __syncthreads();

    const float* norm = is_query ? split.rules.q_norm : split.rules.k_norm;
    float factor = 1;
    if (norm) {
      float sum = 0;
      for (const float part : squares) sum += part;
      factor = 1 / sqrtf(sum / dim + split.rules.norm_epsilon);
    }
    const auto normed = [&](int i) { return norm ? elements[i] * factor * norm[i] : elements[i]; };
    T* to = is_query
                ? static_cast<T*>(split.q) + (token * split.q_heads + head) * dim
                : static_cast<T*>(split.k) + (token * split.kv_heads + head - split.q_heads) * dim;
    for (int i = thread; i < dim; i += kThreads) {
      to[i] = static_cast<T>(split.rules.Rotated(normed, i, position));
    }
    __syncthreads();
  }
}

template <typename T>
Error LaunchType(const HeadSplit& split, StreamHandle stream) {
  const int64_t units = int64_t{split.tokens} * (split.q_heads + 2 * split.kv_heads);
  return LaunchOverlapped<SplitHeads<T>>(std::min(units, kMostBlocks), kThreads, stream, split);
}

}  // namespace

Error LaunchSplitHeads(const HeadSplit& split, StreamHandle stream) {
  if (split.dtype == DType::kF32) return LaunchType<float>(split, stream);
  if (split.dtype == DType::kF16) return LaunchType<Half>(split, stream);
  return LaunchType<BFloat>(split, stream);
}

}  // namespace attnd::gpu
