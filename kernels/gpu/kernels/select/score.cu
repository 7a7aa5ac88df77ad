// The general kernel that scores, in f32 and with no matrix instructions. A thread takes one key,
// against 16 heads of one query at a time.
#include <algorithm>

#include "kernels/gpu/kernels/select/grades.cuh"

namespace attnd::gpu {
namespace {

constexpr int kHeads = 16;
constexpr int kWidth = 8;  // The elements of a key that a thread loads at once.

// Some heads of a query. Those past the last, and elements past the last, are zeros.
struct alignas(16) Heads {
  float elements[kMaxHeadDim][kHeads];
};

template <typename T>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Elements {
  T values[kWidth];
};

// Widens elements of a vector of `dim`, from `first` on. Those past its end are zeros.
template <typename T, typename Widen>
__device__ __forceinline__ Elements<float> LoadElements(const void* vector, int first, int dim,
                                                        Widen widen) {
  const T* from = static_cast<const T*>(vector) + first;
  Elements<float> wide;
  if (dim % kWidth == 0) {
    const Elements<T> stored = *reinterpret_cast<const Elements<T>*>(from);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) wide.values[i] = widen(stored.values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) wide.values[i] = first + i < dim ? widen(from[i]) : 0;
  }
  return wide;
}

// `scale` is for the quantized types.
__device__ __forceinline__ Elements<float> LoadElements(DType type, const void* vector, int first,
                                                        int dim, float scale = 1) {
  const auto cast = [](auto element) { return static_cast<float>(element); };
  if (type == DType::kF32) return LoadElements<float>(vector, first, dim, cast);
  if (type == DType::kF16) return LoadElements<Half>(vector, first, dim, cast);
  if (type == DType::kBF16) return LoadElements<BFloat>(vector, first, dim, cast);
  return LoadElements<uint8_t>(vector, first, dim,
                               [&](uint8_t code) { return Dequantize(type, code) * scale; });
}

ATTND_SHARED int BytesIn(DType type) {
  return type == DType::kF32 ? 4 : (type == DType::kF16 || type == DType::kBF16 ? 2 : 1);
}

// One key in the pages.
class Key {
 public:
  __device__ __forceinline__ Key(const Arguments& arguments, const Sequence& sequence, int32_t key)
      : arguments_(arguments) {
    const CacheLayer& cache = arguments.caches[sequence.cache];
    const int64_t vector = arguments.layout.VectorOf(sequence, key, 0);
    const int bytes = in_record() ? static_cast<int>(sizeof(MlaRecord))
                                  : arguments.key_dim * BytesIn(arguments.kv_dtype);
    stored_ = static_cast<const char*>(cache.k) + vector * bytes;
    if (arguments.key_scales != nullptr) scale_ = arguments.key_scales[0];
    if (arguments.scaling == Scaling::kByToken) scale_ = cache.k_scales[vector];
  }

  __device__ __forceinline__ Elements<float> From(int first) const {
    const void* vector = stored_;
    DType type = arguments_.kv_dtype;
    float scale = scale_;
    const auto* record = static_cast<const MlaRecord*>(stored_);
    if (in_record() && first < MlaRecord::kLatent) {
      scale = record->scales[first / MlaRecord::kGroup];
    } else if (in_record()) {
      vector = record->rotary;
      type = DType::kBF16;
      first -= MlaRecord::kLatent;
    }
    return LoadElements(type, vector, first, arguments_.key_dim, scale);
  }

 private:
  __device__ __forceinline__ bool in_record() const {
    return arguments_.scaling == Scaling::kMlaRecord;
  }

  const Arguments& arguments_;
  const void* stored_;
  float scale_ = 1;
};

// All threads call it.
__device__ __forceinline__ void StageHeads(const Arguments& arguments, int64_t first_vector,
                                           int count, Heads& heads) {
  const int dim = arguments.key_dim;
  const int head = threadIdx.x % kHeads;
  const char* vector = static_cast<const char*>(arguments.q) +
                       (first_vector + head) * dim * BytesIn(arguments.dtype);
  __syncthreads();
  for (int first = threadIdx.x / kHeads * kWidth; first < dim;
       first += kScoreStep / kHeads * kWidth) {
    Elements<float> q{};
    if (head < count) q = LoadElements(arguments.dtype, vector, first, dim);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) heads.elements[first + i][head] = q.values[i];
  }
  __syncthreads();
}

__device__ __forceinline__ void Multiply(const Heads& heads, const Key& key, int dim,
                                         float (&products)[kHeads]) {
  for (int first = 0; first < dim; first += kWidth) {
    const Elements<float> k = key.From(first);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        products[head] += heads.elements[first + i][head] * k.values[i];
      }
    }
  }
}

// All threads call it, each with its own key. `own_query` counts from the item's first.
__device__ __forceinline__ void ScoreKey(const Arguments& arguments, const ScoreArguments& own,
                                         const ScoreItem& item, int32_t own_query, int32_t key,
                                         Heads& heads) {
  const Sequence& sequence = item.sequence;
  const int32_t query = item.first_query + own_query;
  const KeyRange seen = arguments.visibility.KeysOf(sequence, query);
  const bool visible =
      key >= seen.begin && key < seen.end && !MaskHides(sequence, arguments.masks, query, key);
  const int64_t first_vector = int64_t{sequence.query_row + query} * arguments.q_heads;
  const uint32_t candidate = item.FromOrigin(key) / max(own.block, 1);
  const auto index_in = [&](int64_t list) {
    return item.first_grade + list * item.pitch + candidate;
  };
  float score = 0;
  for (int first = 0; first < arguments.q_heads; first += kHeads) {
    const int count = min(kHeads, arguments.q_heads - first);
    StageHeads(arguments, first_vector + first, count, heads);
    if (!visible) continue;
    float products[kHeads] = {};
    Multiply(heads, Key(arguments, sequence, key), arguments.key_dim, products);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head >= count) continue;
      const float scaled = arguments.scale * products[head];
      if (own.block == 0) {
        score += own.weights[first_vector + first + head] * (scaled < 0 ? 0 : scaled);
      } else {
        const int64_t list = int64_t{own_query} * arguments.q_heads + first + head;
        atomicMax(&own.grades[index_in(list)], GradeOf(scaled));
      }
    }
  }
  if (own.block > 0) return;
  StoreGrade<1>(own, index_in(own_query), visible ? GradeOf(score) : kHiddenGrade,
                candidate < static_cast<uint32_t>(item.pitch));
}

__global__ __launch_bounds__(kScoreStep) void ScoreKeys(const __grid_constant__ Arguments arguments,
                                                        const ScoreArguments own) {
  __shared__ Heads heads;
  LetNextStart();
  AwaitPrevious();
  for (const ScoreItem* item = &own.items[blockIdx.x];; item = &own.items[item->next]) {
    for (int32_t first = item->first_key; first < item->keys.end; first += kScoreStep) {
      for (int32_t query = 0; query < item->queries; ++query) {
        ScoreKey(arguments, own, *item, query, first + static_cast<int32_t>(threadIdx.x), heads);
      }
    }
    if (item->next == 0) return;
  }
}

ScoreTiling TilingOf(const Problem& problem, const Selector& /*selector*/) {
  constexpr Seconds kMultiplyAdd(1e-10);
  const double per_key = 1.0 * RoundUp(problem.q_heads, kHeads) * std::max(problem.key_dim, 32);
  return {.queries = 16,
          .blocks_per_multiprocessor = 4,
          .start = Seconds(2e-6),
          .query_step = kScoreStep * per_key * kMultiplyAdd};
}

Error Launch(const Arguments& arguments, const ScoreArguments& own, uint32_t blocks,
             StreamHandle stream) {
  return LaunchOverlapped<ScoreKeys>(blocks, kScoreStep, stream, arguments, own);
}

}  // namespace

ScoreSpec GeneralScoreKernel() {
  return {.runs_on = [](const DeviceProperties&) { return true; },
          .supports = [](const Problem&, const Selector&) { return true; },
          .tiling = TilingOf,
          .launch = Launch};
}

}  // namespace attnd::gpu
