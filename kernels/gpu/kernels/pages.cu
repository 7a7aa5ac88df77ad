#include <algorithm>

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

// A thread moves `Width` elements of K or V.
template <typename T, int Width>
__global__ __launch_bounds__(kThreads) void Append(const __grid_constant__ Arguments arguments,
                                                   const NewTokens tokens) {
  LetNextStart();
  if (tokens.cancel && *static_cast<const volatile uint32_t*>(tokens.cancel) != 0) return;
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
    Run<uint8_t, Width> stored;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      stored.elements[i] =
          Quantize(arguments.kv_dtype, static_cast<float>(from.elements[i]) / scale);
    }
    static_cast<Run<uint8_t, Width>*>(pages)[to] = stored;
  });
}

template <typename T, int Width = 16 / sizeof(T)>
Error LaunchAppendType(const Arguments& arguments, const NewTokens& tokens, StreamHandle stream) {
  const int value_dim = tokens.v ? arguments.value_dim : 0;
  if (arguments.key_dim % Width != 0 || value_dim % Width != 0) {
    return LaunchAppendType<T, 1>(arguments, tokens, stream);
  }
  const int64_t threads =
      tokens.count * arguments.layout.kv_heads * (arguments.key_dim + value_dim) / Width;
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
