#include <algorithm>

#include "kernels/api/rules/scales.h"
#include "kernels/gpu/kernels/pages.h"
#include "kernels/gpu/kernels/portable.cuh"

namespace attnd::gpu {
namespace {

constexpr int kThreads = 128;

// Blocks are short, so that a high-priority launch can pass between them.
uint32_t BlocksFor(int64_t threads) {
  return std::min<int64_t>(CeilDiv<int64_t>(threads, kThreads), kMostBlocks);
}

template <typename Body>
__device__ __forceinline__ void ForEachIndex(int64_t count, Body body) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count; index += step) {
    body(index);
  }
}

template <typename T, int Count>
struct alignas(sizeof(T) * Count) Run {
  T elements[Count];
};

template <typename T, int Width>
__device__ __forceinline__ Run<uint8_t, Width> QuantizeRun(DType type, const Run<T, Width>& from,
                                                           float scale) {
  Run<uint8_t, Width> codes;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    codes.elements[i] = Quantize(type, static_cast<float>(from.elements[i]) / scale);
  }
  return codes;
}

__device__ __forceinline__ bool AreStale(const NewTokens& tokens) {
  return tokens.cancel && *static_cast<const volatile uint32_t*>(tokens.cancel) != 0;
}

// A thread moves `Width` elements of K or V.
template <typename T, int Width>
__global__ __launch_bounds__(kThreads) void Append(const __grid_constant__ Arguments arguments,
                                                   const NewTokens tokens) {
  LetNextStart();
  if (AreStale(tokens)) return;
  const int32_t heads = arguments.layout.kv_heads;
  const int key_runs = arguments.key_dim / Width;
  const int runs = key_runs + (tokens.v ? arguments.value_dim / Width : 0);
  ForEachIndex(tokens.count * heads * runs, [&](int64_t index) {
    const int64_t vector = index / runs;
    const bool is_key = index % runs < key_runs;
    const int run = index % runs - (is_key ? 0 : key_runs);
    const int pitch = is_key ? key_runs : runs - key_runs;
    const auto from =
        static_cast<const Run<T, Width>*>(is_key ? tokens.k : tokens.v)[vector * pitch + run];
    const Slot slot = tokens.slots[vector / heads];
    if (slot.index < 0) return;
    const int32_t head = vector % heads;
    void* pages = is_key ? arguments.caches[slot.cache].k : arguments.caches[slot.cache].v;
    const int64_t to = arguments.layout.VectorOf(slot, head) * pitch + run;
    if (!arguments.key_scales) {
      static_cast<Run<T, Width>*>(pages)[to] = from;
      return;
    }
    const float scale = (is_key ? arguments.key_scales : arguments.value_scales)[head];
    static_cast<Run<uint8_t, Width>*>(pages)[to] = QuantizeRun(arguments.kv_dtype, from, scale);
  });
}

// A team of threads takes a part of a head: the elements that share a scale, or a record's rotary
// elements, which have none.
constexpr int kTeam = 16;
constexpr int kTeams = kThreads / kTeam;

ATTND_SHARED int PartsInHead(const Arguments& arguments) {
  if (arguments.scaling == Scaling::kByToken) return arguments.v_in_k ? 1 : 2;
  return MlaRecord::kLatent / MlaRecord::kGroup + 1;
}

template <typename T>
struct Part {
  const T* from = nullptr;
  int elements = 0;
  void* to = nullptr;  // Null when the token has no slot.
  float* scale = nullptr;
};

template <typename T>
__device__ __forceinline__ Part<T> PartAt(const Arguments& arguments, const NewTokens& tokens,
                                          int64_t index) {
  const bool in_record = arguments.scaling == Scaling::kMlaRecord;
  const int64_t vector = index / PartsInHead(arguments);
  const int number = index % PartsInHead(arguments);
  const bool is_key = in_record || number == 0;
  const int dim = is_key ? arguments.key_dim : arguments.value_dim;
  const int first = in_record ? number * MlaRecord::kGroup : 0;
  Part<T> part{.from = static_cast<const T*>(is_key ? tokens.k : tokens.v) + vector * dim + first,
               .elements = in_record ? min(MlaRecord::kGroup, dim - first) : dim};
  const Slot slot = tokens.slots[vector / arguments.layout.kv_heads];
  if (slot.index < 0) return part;
  const CacheLayer& cache = arguments.caches[slot.cache];
  const int64_t to = arguments.layout.VectorOf(slot, vector % arguments.layout.kv_heads);
  if (!in_record) {
    part.to = static_cast<uint8_t*>(is_key ? cache.k : cache.v) + to * dim;
    part.scale = (is_key ? cache.k_scales : cache.v_scales) + to;
  } else if (MlaRecord& record = static_cast<MlaRecord*>(cache.k)[to]; first < MlaRecord::kLatent) {
    part.to = &record.latent[first];
    part.scale = &record.scales[number];
  } else {
    part.to = record.rotary;
  }
  return part;
}

// As integers, the bits of magnitudes keep their order, and NaN is above them all.
__device__ __forceinline__ int32_t MagnitudeOf(float value) {
  return __builtin_bit_cast(int32_t, value) & INT32_MAX;
}

// For pages that hold their own scales.
template <typename T, int Width>
__global__ __launch_bounds__(kThreads) void AppendWithScales(
    const __grid_constant__ Arguments arguments, const NewTokens tokens) {
  __shared__ Run<int32_t, kTeam> largest[kTeams];
  LetNextStart();
  const bool stale = AreStale(tokens);  // Threads may disagree, so none leaves before the barriers.
  const int team = threadIdx.x / kTeam;
  const int member = threadIdx.x % kTeam;
  const int64_t count = tokens.count * arguments.layout.kv_heads * PartsInHead(arguments);
  for (int64_t first = int64_t{blockIdx.x} * kTeams; first < count;
       first += int64_t{gridDim.x} * kTeams) {
    const int64_t index = first + team;
    const Part<T> part = index < count ? PartAt<T>(arguments, tokens, index) : Part<T>();
    const int runs = part.elements / Width;
    const auto* from = reinterpret_cast<const Run<T, Width>*>(part.from);
    // Most heads give a thread one run, which is then read once.
    const Run<T, Width> own = member < runs ? from[member] : Run<T, Width>();
    int32_t top = 0;
    for (int run = member; run < runs; run += kTeam) {
      const Run<T, Width> loaded = run == member ? own : from[run];
#pragma unroll
      for (const T element : loaded.elements)
        top = max(top, MagnitudeOf(static_cast<float>(element)));
    }
    largest[team].elements[member] = top;
    __syncthreads();
#pragma unroll
    for (const int32_t other : largest[team].elements) top = max(top, other);
    __syncthreads();
    if (stale || !part.to) continue;
    const float scale = TokenScaleOf(arguments.kv_dtype, __builtin_bit_cast(float, top));
    if (part.scale && member == 0) *part.scale = scale;
    for (int run = member; run < runs; run += kTeam) {
      const Run<T, Width> loaded = run == member ? own : from[run];
      if (part.scale) {
        static_cast<Run<uint8_t, Width>*>(part.to)[run] =
            QuantizeRun(arguments.kv_dtype, loaded, scale);
        continue;
      }
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        static_cast<BFloat*>(part.to)[run * Width + i] =
            static_cast<BFloat>(static_cast<float>(loaded.elements[i]));
      }
    }
  }
}

template <typename T, int Width = 16 / sizeof(T)>
Error LaunchAppendType(const Arguments& arguments, const NewTokens& tokens, StreamHandle stream) {
  const int value_dim = tokens.v ? arguments.value_dim : 0;
  if (arguments.key_dim % Width != 0 || value_dim % Width != 0) {
    return LaunchAppendType<T, 1>(arguments, tokens, stream);
  }
  const int64_t vectors = tokens.count * arguments.layout.kv_heads;
  if (arguments.scaling != Scaling::kFixed) {
    return LaunchInTurn<AppendWithScales<T, Width>>(
        BlocksFor(vectors * PartsInHead(arguments) * kTeam), kThreads, stream, arguments, tokens);
  }
  const int64_t threads = vectors * (arguments.key_dim + value_dim) / Width;
  return LaunchInTurn<Append<T, Width>>(BlocksFor(threads), kThreads, stream, arguments, tokens);
}

__device__ __forceinline__ void CopyUpTo16(char* to, const char* from, int64_t bytes) {
  const int size = Clamp<int64_t>(bytes, 0, 16);
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | size) % 16 == 0) {
    *reinterpret_cast<Run<uint32_t, 4>*>(to) = *reinterpret_cast<const Run<uint32_t, 4>*>(from);
  } else {
    for (int i = 0; i < size; ++i) to[i] = from[i];
  }
}

// A thread moves 16 bytes.
__global__ __launch_bounds__(kThreads) void CopyBlocks(Blocks targets, Blocks sources,
                                                       int64_t count, int64_t bytes) {
  const int64_t pieces = CeilDiv<int64_t>(bytes, 16);
  ForEachIndex(count * pieces, [&](int64_t index) {
    const int64_t block = index / pieces;
    const int64_t offset = index % pieces * 16;
    const auto at = [&](const Blocks& blocks) {
      return offset + (blocks.list ? static_cast<char*>(blocks.list[block])
                                   : static_cast<char*>(blocks.first) + block * bytes);
    };
    CopyUpTo16(at(targets), at(sources), bytes - offset);
  });
}

__global__ __launch_bounds__(kThreads) void CopyRanges(const ByteRange* ranges) {
  const ByteRange range = ranges[blockIdx.x];
  for (int64_t offset = threadIdx.x * 16; offset < range.bytes; offset += kThreads * 16) {
    CopyUpTo16(range.to + offset, range.from + offset, range.bytes - offset);
  }
}

}  // namespace

Error LaunchAppend(const Arguments& arguments, const NewTokens& tokens, StreamHandle stream) {
  if (arguments.dtype == DType::kF32) return LaunchAppendType<float>(arguments, tokens, stream);
  if (arguments.dtype == DType::kF16) return LaunchAppendType<Half>(arguments, tokens, stream);
  return LaunchAppendType<BFloat>(arguments, tokens, stream);
}

Error LaunchCopy(Blocks targets, Blocks sources, int64_t count, int64_t bytes,
                 StreamHandle stream) {
  return LaunchInTurn<CopyBlocks>(BlocksFor(count * CeilDiv<int64_t>(bytes, 16)), kThreads, stream,
                                  targets, sources, count, bytes);
}

Error LaunchCopyRanges(const ByteRange* ranges, uint32_t count, StreamHandle stream) {
  return LaunchInTurn<CopyRanges>(count, kThreads, stream, ranges);
}

}  // namespace attnd::gpu
