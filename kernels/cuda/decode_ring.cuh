// Streams an item's K and V from their pages into a ring of stages in shared memory.
#pragma once

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/launch.h"

namespace attnd::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kRows = 16 * kWarps;
inline constexpr int kStages = 3;

// Heads smaller than Dim are padded with zeros as they are loaded.
template <DType Stored, int Dim>
struct Shape {
  static constexpr DType kStored = Stored;
  static constexpr bool kQuantized = IsQuantized(Stored);
  // What the tensor cores multiply. f16 holds every fp8 and int8 value.
  using T = std::conditional_t<Stored == DType::kBF16, __nv_bfloat16, __half>;
  static constexpr int kDim = Dim;
  static constexpr int kElementBytes = SizeOf(Stored);
  static constexpr int kRowBytes = Dim * kElementBytes;
  static constexpr int kKeys = kRowBytes < 128 ? 128 : (16 << 10) / kRowBytes;  // In a stage.
};

// Rows of 16-byte chunks, which are permuted so that the eight rows of an ldmatrix meet all banks.
template <int Rows, int Bytes>
struct Swizzled {
  static constexpr int kChunks = Bytes / 16;
  uint4 chunks[Rows][kChunks];

  __device__ __forceinline__ uint4* At(int row, int chunk) {
    return &chunks[row][chunk ^ (kChunks >= 8 ? row % 8 : row / 2 % 4)];
  }
};

template <typename S>
struct Stage {
  Swizzled<S::kKeys, S::kRowBytes> keys;
  Swizzled<S::kKeys, S::kRowBytes> values;
};

// Starts to copy 16 bytes, or writes zeros and reads nothing.
__device__ __forceinline__ void CopyOrClear(void* to, const void* from, bool copy) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
               "l"(from), "r"(copy ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until all but the block's last `Pending` groups of copies have arrived.
template <int Pending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  __syncthreads();
}

// Each warp loads a quarter of a stage's keys. A lane looks up the page of one of them, a stage
// before it is needed, so any page size costs the same and the table's latency is hidden.
template <typename S>
class Loader {
 public:
  // Starts to fill all stages but the last.
  __device__ __forceinline__ Loader(const Arguments& arguments, const Sequence& sequence,
                                    const WorkItem& item, Stage<S>* stages)
      : arguments_(arguments),
        sequence_(sequence),
        item_(item),
        keys_(static_cast<const char*>(arguments.caches[sequence.cache].k) + OwnByte()),
        values_(static_cast<const char*>(arguments.caches[sequence.cache].v) + OwnByte()),
        key_(item.keys.begin + static_cast<int>(threadIdx.x) / 32 * kWarpKeys) {
    Address addresses[kStages];
#pragma unroll
    for (int i = 0; i < kStages; ++i) addresses[i] = LookUp(key_ + i * S::kKeys);
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) Load(stages[i], addresses[i]);
    next_ = addresses[kStages - 1];
  }

  // Commits one group of copies, which is empty past the item's end.
  __device__ __forceinline__ void LoadNext(Stage<S>& stage) {
    Load(stage, next_);
    next_ = LookUp(key_);
  }

 private:
  static constexpr int kWarpKeys = S::kKeys / kWarps;
  static constexpr int kChunks = S::kRowBytes / 16;

  struct Address {
    int32_t page = 0;
    int32_t token = 0;
  };

  static __device__ __forceinline__ int OwnByte() { return LaneIndex() % kChunks * 16; }

  __device__ __forceinline__ Address LookUp(int32_t first) const {
    const KeyLayout& layout = arguments_.layout;
    const uint32_t key = first + LaneIndex() % kWarpKeys;
    if (key >= item_.keys.end) return {};
    if (layout.page_size == 0) return {sequence_.key_row + static_cast<int32_t>(key)};
    const uint32_t index = key / layout.page_size;
    return {__ldg(layout.pages + sequence_.first_page + index),
            static_cast<int32_t>(key - index * layout.page_size)};
  }

  __device__ __forceinline__ void Load(Stage<S>& stage, Address address) {
    const int32_t left = item_.keys.end - key_;
    const int first_row = threadIdx.x / 32 * kWarpKeys;
    // Products take 16 keys at a time, so the zeros go on to the next multiple of that.
    if (left + first_row % 16 > 0) {
      KeyLayout layout = arguments_.layout;
      layout.page_size = max(layout.page_size, 1);
      const int64_t own = layout.VectorAt(address.page, address.token, item_.kv_head);
      const uint32_t key_bytes = arguments_.key_dim * S::kElementBytes;
      const uint32_t value_bytes = arguments_.value_dim * S::kElementBytes;
      const uint32_t value_pitch = arguments_.value_stride * S::kElementBytes;
#pragma unroll
      for (int first = 0; first < kWarpKeys; first += 32 / kChunks) {
        const int row = first + LaneIndex() / kChunks;
        const uint64_t vector = __shfl_sync(kWholeWarp, own, row);
        CopyOrClear(stage.keys.At(first_row + row, OwnByte() / 16), keys_ + vector * key_bytes,
                    row < left && OwnByte() < key_bytes);
        CopyOrClear(stage.values.At(first_row + row, OwnByte() / 16),
                    values_ + vector * value_pitch, row < left && OwnByte() < value_bytes);
      }
    }
    CommitCopies();
    key_ += S::kKeys;
  }

  const Arguments& arguments_;
  const Sequence& sequence_;
  const WorkItem& item_;
  const char* const keys_;
  const char* const values_;
  int32_t key_;  // This warp's first in the next stage to load.
  Address next_;
};

}  // namespace attnd::cuda::decode
