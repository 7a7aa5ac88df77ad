// A block takes one list. It sets a bit for each key that the list names, which drops repeats and
// sorts, counts the bits, and then finds the key for each place of the result.
#include <algorithm>

#include "kernels/api/rules/lists.h"
#include "kernels/gpu/kernels/lists.h"
#include "kernels/gpu/kernels/portable.cuh"

namespace attnd::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kWords = 4096;
constexpr int kWindow = 32 * kWords;  // The keys that the bits cover at once.
constexpr int kTeam = 16;             // Threads whose counts are added up first.
constexpr int kBatch = 4;             // Entries or places that a thread has in flight.

struct Bitmap {
  uint32_t bits[kWords];
  int32_t before[kWords];  // The bits that are set in earlier words.
  int32_t thread_counts[kThreads];
  int32_t team_counts[kThreads / kTeam];

  // `keys` count from the window's start.
  __device__ __forceinline__ void Set(KeyRange keys) {
    for (int32_t key = keys.begin; key < keys.end; key = (key | 31) + 1) {
      const int count = min(keys.end - key, 32 - key % 32);
      atomicOr(&bits[key / 32], ~0U >> (32 - count) << key % 32);
    }
  }

  // All threads call it. Fills `before`, and returns the number of bits.
  __device__ __forceinline__ int32_t Count(int words) {
    const int thread = threadIdx.x;
    const int run = CeilDiv(words, kThreads) | 1;  // An odd stride meets every bank.
    const int end = min(words, (thread + 1) * run);
    int32_t own = 0;
    for (int word = thread * run; word < end; ++word) own += __popc(bits[word]);
    thread_counts[thread] = own;
    __syncthreads();
    int32_t earlier = 0;
#pragma unroll
    for (int i = 0; i < kTeam; ++i) {
      earlier += i < thread % kTeam ? thread_counts[thread - thread % kTeam + i] : 0;
    }
    if (thread % kTeam == kTeam - 1) team_counts[thread / kTeam] = earlier + own;
    __syncthreads();
    int32_t total = 0;
#pragma unroll
    for (int team = 0; team < kThreads / kTeam; ++team) {
      earlier += team < thread / kTeam ? team_counts[team] : 0;
      total += team_counts[team];
    }
    for (int word = thread * run; word < end; ++word) {
      before[word] = earlier;
      earlier += __popc(bits[word]);
    }
    __syncthreads();
    return total;
  }

  // Replaces each rank with the bit that has so many before it.
  __device__ __forceinline__ void Find(int32_t (&ranks)[kBatch], int words) const {
    int found[kBatch] = {};
    for (int left = words; left > 1; left -= left / 2) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (before[found[i] + left / 2] <= ranks[i]) found[i] += left / 2;
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t word = bits[found[i]];
      const int rank = ranks[i] - before[found[i]];
      int bit = 0;
#pragma unroll
      for (int step = 16; step > 0; step /= 2) {
        if (static_cast<int>(__popc(word << (32 - bit - step))) <= rank) bit += step;
      }
      ranks[i] = 32 * found[i] + bit;
    }
  }
};

struct List {
  const Arguments& arguments;
  const ListInputs& inputs;
  const int64_t number;
  const int32_t row = static_cast<int32_t>(number / inputs.shape.heads);
  const Sequence sequence = arguments.sequences[inputs.sequence_of_row[row]];
  const int32_t query = row - sequence.query_row;

  __device__ __forceinline__ void Mark(KeyRange window, Bitmap& bitmap) const {
    const KeyLists& shape = inputs.shape;
    // Volatile, so that the entry that is checked is the one that is used.
    const volatile int32_t* entries = inputs.indices + number * shape.entries;
    for (int32_t first = threadIdx.x; first < shape.entries; first += kBatch * kThreads) {
      int32_t own[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        own[i] = first + i * kThreads < shape.entries ? entries[first + i * kThreads] : kNoIndex;
      }
#pragma unroll
      for (const int32_t entry : own) {
        if (!IsInRange(shape, sequence, arguments.layout.page_size > 0, entry)) {
          *inputs.bad = {row, entry};
        }
        const KeyRange keys = KeysNamedBy(shape, sequence, entry).Within(window);
        bitmap.Set({keys.begin - window.begin, keys.end - window.begin});
      }
    }
  }

  __device__ __forceinline__ void ClearMasked(KeyRange window, Bitmap& bitmap) const {
    const KeyRange masked = KeyRange{FirstMaskedKey(sequence), sequence.keys}.Within(window);
    if (masked.size() == 0) return;
    for (int32_t key = masked.begin + threadIdx.x; key < masked.end; key += kThreads) {
      const int32_t bit = key - window.begin;
      if (MaskHides(sequence, arguments.masks, query, key)) {
        atomicAnd(&bitmap.bits[bit / 32], ~(1U << bit % 32));
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void Resolve(Bitmap& bitmap) const {
    const KeyRange visible = arguments.visibility.KeysOf(sequence, query);
    const int32_t most = MostListed(inputs.shape, visible);
    int32_t* const keys =
        const_cast<int32_t*>(arguments.lists.keys) + number * arguments.lists.pitch;
    int32_t count = 0;
    KeyRange window{visible.begin, visible.begin};
    do {
      window = KeyRange{window.end, window.end + kWindow}.Within(visible);
      const int words = CeilDiv(window.size(), 32);
      for (int word = threadIdx.x; word < words; word += kThreads) bitmap.bits[word] = 0;
      __syncthreads();
      Mark(window, bitmap);
      __syncthreads();
      ClearMasked(window, bitmap);
      // Entries that change between windows could name more.
      const int32_t found = min(bitmap.Count(words), most - count);
      for (int32_t first = threadIdx.x; first < found; first += kBatch * kThreads) {
        int32_t ranks[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) ranks[i] = first + i * kThreads;
        bitmap.Find(ranks, words);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int32_t rank = first + i * kThreads;
          if (rank < found) keys[count + rank] = window.begin + ranks[i];
        }
      }
      count += found;
      __syncthreads();
    } while (window.end < visible.end);
    for (int32_t place = count + threadIdx.x; place < arguments.lists.pitch; place += kThreads) {
      keys[place] = kNoIndex;
    }
    if (threadIdx.x == 0) const_cast<int32_t*>(arguments.lists.counts)[number] = count;
  }
};

__global__ __launch_bounds__(kThreads) void ResolveLists(
    const __grid_constant__ Arguments arguments, const __grid_constant__ ListInputs inputs) {
  __shared__ Bitmap bitmap;
  LetNextStart();
  for (int64_t number = blockIdx.x; number < inputs.count; number += gridDim.x) {
    List{arguments, inputs, number}.Resolve(bitmap);
  }
  AwaitPrevious();
}

}  // namespace

Error LaunchResolve(const Arguments& arguments, const ListInputs& inputs, bool after_append,
                    StreamHandle stream) {
  const auto blocks = static_cast<uint32_t>(std::min(inputs.count, kMostBlocks / 4));
  return after_append ? LaunchOverlapped<ResolveLists>(blocks, kThreads, stream, arguments, inputs)
                      : LaunchInTurn<ResolveLists>(blocks, kThreads, stream, arguments, inputs);
}

}  // namespace attnd::gpu
