// A block takes one list. It sets a bit for each key that the list names, which drops repeats and
// sorts, counts the bits, and then lists them.
#include <algorithm>

#include "kernels/api/rules/lists.h"
#include "kernels/gpu/kernels/lists.h"
#include "kernels/gpu/kernels/scan.cuh"

namespace attnd::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWords = 4096;
constexpr int kWindow = 32 * kWords;  // The keys that the bits cover at once.
constexpr int kBatch = 8;             // Entries that a thread loads at once.
constexpr int kStaged = kBatch * kThreads;

// Bit i stands for key i of a window. All threads call Count and List.
struct Bitmap {
  uint32_t bits[kWords];
  int32_t before[kWords];  // The bits that are set in earlier words.
  int32_t staged[kStaged];
  BlockScan<kThreads> scan;

  __device__ __forceinline__ void Set(KeyRange keys) {
#pragma unroll 1
    for (int32_t key = keys.begin; key < keys.end; key = (key | 31) + 1) {
      const int count = min(keys.end - key, 32 - (key & 31));
      atomicOr(&bits[key >> 5], ~0U >> (32 - count) << (key & 31));
    }
  }

  // Fills `before`, and returns the number of bits.
  __device__ __forceinline__ int32_t Count(int words) {
    const int thread = threadIdx.x;
    const int run = CeilDiv(words, kThreads) | 1;  // An odd stride meets every bank.
    const int end = min(words, (thread + 1) * run);
    uint32_t own = 0;
#pragma unroll 2
    for (int word = thread * run; word < end; ++word) own += __popc(bits[word]);
    auto [earlier, total] = scan.Sum(own);
#pragma unroll 2
    for (int word = thread * run; word < end; ++word) {
      before[word] = earlier;
      earlier += __popc(bits[word]);
    }
    __syncthreads();
    return static_cast<int32_t>(total);
  }

  // Writes the first `count` bits' keys, by way of `staged`, so that the stores are of whole lines.
  __device__ __forceinline__ void List(int words, int32_t first_key, int32_t count, int32_t* keys) {
#pragma unroll 1
    for (int32_t first = 0; first < count; first += kStaged) {
#pragma unroll 1
      for (int word = threadIdx.x; word < words; word += kThreads) {
        int32_t place = before[word] - first;
        uint32_t left = place > -32 && place < kStaged ? bits[word] : 0;
#pragma unroll 1
        for (; left != 0; left &= left - 1, ++place) {
          if (place >= 0 && place < kStaged) staged[place] = 32 * word + __popc(~left & (left - 1));
        }
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int place = threadIdx.x + i * kThreads;
        if (first + place < count) keys[first + place] = first_key + staged[place];
      }
      __syncthreads();
    }
  }
};

// The tables have left the cache since the last layer, so loads that wait for each other are slow.
// In plain decode a row's number is its sequence's.
__device__ __forceinline__ Sequence SequenceOf(const Arguments& arguments, const ListInputs& inputs,
                                               int32_t row) {
  const auto count = static_cast<int32_t>(arguments.sequence_bytes / sizeof(Sequence));
  const int32_t guess = min(row, count - 1);
  const Sequence guessed = arguments.sequences[guess];
  const int32_t index = inputs.sequence_of_row[row];
  return index == guess ? guessed : arguments.sequences[index];
}

struct Entries {
  int32_t values[kBatch];
};

struct List {
  const Arguments& arguments;
  const ListInputs& inputs;
  const int64_t number;
  const Entries first_entries = Load(threadIdx.x);
  const int32_t row =
      static_cast<int32_t>(inputs.shape.heads == 1 ? number : number / inputs.shape.heads);
  const Sequence sequence = SequenceOf(arguments, inputs, row);
  const int32_t query = row - sequence.query_row;

  __device__ __forceinline__ Entries Load(int32_t first) const {
    // Volatile, so that the entry that is checked is the one that is used.
    const volatile int32_t* list = inputs.indices + number * inputs.shape.entries;
    Entries own;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int32_t at = first + i * kThreads;
      own.values[i] = at < inputs.shape.entries ? list[at] : kNoIndex;
    }
    return own;
  }

  // Most entries name one key of the window. The others go through `staged` to the full rule.
  __device__ __forceinline__ void Mark(KeyRange window, Bitmap& bitmap) const {
    const KeyLists& shape = inputs.shape;
    const int64_t start = sequence.key_position + window.begin;
    const bool simple = shape.block == 1 && start + window.size() <= INT32_MAX;
    const uint32_t size = simple ? window.size() : 0;
    Entries own = first_entries;
#pragma unroll 1
    for (int32_t first = threadIdx.x; first < shape.entries; first += kStaged) {
      if (first >= kThreads) own = Load(first);
      int others = threadIdx.x;
#pragma unroll
      for (const int32_t entry : own.values) {
        const uint32_t bit = static_cast<uint32_t>(entry) - static_cast<uint32_t>(start);
        if (bit < size) {
          atomicOr(&bitmap.bits[bit / 32], 1U << bit % 32);
        } else if (entry != kNoIndex) {
          bitmap.staged[others] = entry;
          others += kThreads;
        }
      }
#pragma unroll 1
      for (int at = threadIdx.x; at < others; at += kThreads) {
        const int32_t entry = bitmap.staged[at];
        if (!IsInRange(shape, sequence, arguments.layout.page_size > 0, entry))
          *inputs.bad = {row, entry};
        const KeyRange keys = KeysNamedBy(shape, sequence, entry).Within(window);
        bitmap.Set({keys.begin - window.begin, keys.end - window.begin});
      }
    }
  }

  __device__ __forceinline__ void ClearMasked(KeyRange window, Bitmap& bitmap) const {
    const KeyRange masked = KeyRange{FirstMaskedKey(sequence), sequence.keys}.Within(window);
    if (masked.size() == 0) return;
#pragma unroll 1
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
#pragma unroll 1
      for (int word = threadIdx.x; word < words; word += kThreads) bitmap.bits[word] = 0;
      __syncthreads();
      Mark(window, bitmap);
      __syncthreads();
      ClearMasked(window, bitmap);
      // Entries that change between windows could name more.
      const int32_t found = min(bitmap.Count(words), most - count);
      bitmap.List(words, window.begin, found, keys + count);
      count += found;
    } while (window.end < visible.end);
#pragma unroll 1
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
  const auto blocks = static_cast<uint32_t>(std::min(inputs.count, kMostBlocks / 2));
  return after_append ? LaunchOverlapped<ResolveLists>(blocks, kThreads, stream, arguments, inputs)
                      : LaunchInTurn<ResolveLists>(blocks, kThreads, stream, arguments, inputs);
}

}  // namespace attnd::gpu
