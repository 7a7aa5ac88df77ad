// Streams an item's K and V from their pages into a ring of stages in shared memory.
#pragma once

#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/ptx/copies.cuh"

namespace attnd::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kRows = 16 * kWarps;
inline constexpr int kStages = 3;

// What a kernel is compiled for. Even where they are not taken, branches for lists and a bias cost
// the others up to a quarter of their speed.
enum class Options : uint8_t { kUsual, kTokenScales, kAny };

// Heads smaller than Dim are padded with zeros as they are loaded. `Short` items spend their time
// starting and ending, so their stages are smaller, and more blocks run at once.
template <DType Stored, int Dim, Options Takes, bool Short = false>
struct Shape {
  static constexpr DType kStored = Stored;
  static constexpr bool kQuantized = IsQuantized(Stored);
  static constexpr bool kTakesAny = Takes == Options::kAny;
  static constexpr bool kTakesScales = kQuantized && Takes != Options::kUsual;
  // What the tensor cores multiply. f16 holds every fp8 and int8 value.
  using T = std::conditional_t<Stored == DType::kF32, float,
                               std::conditional_t<Stored == DType::kBF16, __nv_bfloat16, __half>>;
  static constexpr int kQueryBytes = Dim * sizeof(T);
  static constexpr int kDim = Dim;
  static constexpr int kElementBytes = SizeOf(Stored);
  static constexpr int kRowBytes = Dim * kElementBytes;
  // The keys in a stage.
  static constexpr int kKeys = Short ? 64 : (kRowBytes < 128 ? 128 : (16 << 10) / kRowBytes);
  static constexpr int kBlocksPerMultiprocessor = Short ? 4 : 2;

  static __device__ __forceinline__ bool HasLists(const Arguments& arguments) {
    return kTakesAny && arguments.lists.keys;
  }
  static __device__ __forceinline__ bool HasScales(const Arguments& arguments) {
    return kTakesAny ? arguments.scaling == Scaling::kByToken : kTakesScales;
  }
};

// Rows of 16-byte chunks, which are permuted so that the eight rows of an ldmatrix meet all banks.
template <int Rows, int Bytes>
struct Swizzled {
  static constexpr int kChunks = Bytes / 16;
  uint4 chunks[Rows][kChunks];

  __device__ __forceinline__ uint32_t AddressOf(int row, int chunk) {
    return SharedAddress(At(row, chunk));
  }
  __device__ __forceinline__ uint4* At(int row, int chunk) {
    return &chunks[row][chunk ^ (kChunks >= 8 ? row % 8 : row / 2 % 4)];
  }
};

template <typename S, bool = S::kTakesScales>
struct StageScales {};

template <typename S>
struct StageScales<S, true> {
  float key_scales[S::kKeys];
  float value_scales[S::kKeys];
};

template <typename S>
struct Stage : StageScales<S> {
  Swizzled<S::kKeys, S::kRowBytes> keys;
  Swizzled<S::kKeys, S::kRowBytes> values;
};

// Waits until all but the block's last `Pending` groups of copies have arrived.
template <int Pending>
__device__ __forceinline__ void AwaitCopies() {
  AwaitOwnCopies<Pending>();
  __syncthreads();
}

// Each warp loads a quarter of a stage's keys. A lane looks up the page of one of them, a stage
// before it is needed, and reads an index list a stage before that.
template <typename S>
class Loader {
 public:
  // Starts to fill all stages but the last, and calls `after_first` between the first two.
  template <typename Action>
  __device__ __forceinline__ Loader(const Arguments& arguments, const Sequence& sequence,
                                    const WorkItem& item, Stage<S>* stages, Action after_first)
      : arguments_(arguments),
        sequence_(sequence),
        item_(item),
        keys_(static_cast<const char*>(arguments.caches[sequence.cache].k) + OwnByte()),
        values_(static_cast<const char*>(arguments.caches[sequence.cache].v) + OwnByte()),
        in_runs_(arguments.layout.page_size > 0 && !S::HasLists(arguments) &&
                 (arguments.layout.page_size | item.keys.begin) % kRunKeys == 0 &&
                 arguments.key_dim == S::kDim && arguments.value_dim == S::kDim),
        place_(item.keys.begin + static_cast<int>(threadIdx.x) / 32 * kWarpKeys) {
    int32_t keys[kStages + 1];
#pragma unroll
    for (int i = 0; i <= kStages; ++i) keys[i] = OwnKey(place_ + i * S::kKeys);
    Address addresses[kStages];
#pragma unroll
    for (int i = 0; i < kStages; ++i) addresses[i] = LookUp(keys[i]);
    static_assert(kStages == 3);
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      Load(stages[i], i == 0 ? addresses[0] : addresses[1]);
      if (i == 0) after_first();
    }
    next_ = addresses[kStages - 1];
    later_key_ = keys[kStages];
  }

  // Commits one group of copies, which is empty past the item's end.
  __device__ __forceinline__ void LoadNext(Stage<S>& stage) {
    // Loads return in order, so a look-up behind these copies would hold up the next ones.
    const Address address = next_;
    next_ = LookUp(S::kTakesAny ? later_key_ : OwnKey(place_ + S::kKeys));
    later_key_ = OwnKey(place_ + 2 * S::kKeys);
    Load(stage, address);
  }

 private:
  static constexpr int kWarpKeys = S::kKeys / kWarps;
  static constexpr int kRunKeys = kWarpKeys < 16 ? kWarpKeys : 16;
  static constexpr int kChunks = S::kRowBytes / 16;
  static constexpr int32_t kNoKey = -1;

  struct Address {
    int32_t page = 0;
    int32_t token = 0;
  };

  static __device__ __forceinline__ int OwnByte() { return LaneIndex() % kChunks * 16; }

  // This lane's key among the warp's from `first` on, or kNoKey.
  __device__ __forceinline__ int32_t OwnKey(int32_t first) const {
    int32_t key = first + LaneIndex() % kWarpKeys;
    if (key >= item_.keys.end) return kNoKey;
    if (S::HasLists(arguments_)) {
      asm volatile("ld.global.s32 %0, [%1];"
                   : "=r"(key)
                   : "l"(arguments_.lists.KeysOf(sequence_, item_) + key)
                   : "memory");
    }
    return key;
  }

  __device__ __forceinline__ Address LookUp(int32_t own_key) const {
    const KeyLayout& layout = arguments_.layout;
    if (own_key == kNoKey) return {};
    const uint32_t key = own_key;
    if (layout.page_size == 0) return {sequence_.key_row + static_cast<int32_t>(key)};
    const uint32_t index = key / layout.page_size;
    Address address{.token = static_cast<int32_t>(key - index * layout.page_size)};
    asm volatile("ld.global.nc.s32 %0, [%1];"
                 : "=r"(address.page)
                 : "l"(layout.pages + sequence_.first_page + index)
                 : "memory");
    return address;
  }

  __device__ __forceinline__ void Load(Stage<S>& stage, Address address) {
    const int32_t left = item_.keys.end - place_;
    const int first_row = threadIdx.x / 32 * kWarpKeys;
    KeyLayout layout = arguments_.layout;
    layout.page_size = max(layout.page_size, 1);
    const int64_t own = layout.VectorAt(address.page, address.token, item_.kv_head);
    if constexpr (S::kTakesScales) {
      if (S::HasScales(arguments_)) LoadScales(stage, first_row, own, left);
    }
    if (S::kQueryBytes > 256 && in_runs_ && left >= kWarpKeys) {
      LoadRuns(stage, first_row, own);
    } else if (left + first_row % 32 > 0) {
      // Products take up to 32 keys at a time, so the zeros go on to the next multiple of that.
      LoadRows(stage, first_row, own, left);
    }
    CommitCopies();
    place_ += S::kKeys;
  }

  // The largest heads have no registers to spare for an address a row. For smaller heads this path
  // would only add code, and a short launch is bound by fetching its code.
  __device__ __forceinline__ void LoadRuns(Stage<S>& stage, int first_row, int64_t own) const {
    const uint64_t policy = Policy();
    const int lane_row = LaneIndex() / kChunks;
#pragma unroll
    for (int run = 0; run < kWarpKeys; run += kRunKeys) {
      const int64_t offset = (__shfl_sync(kWholeWarp, own, run) + lane_row) * S::kRowBytes;
#pragma unroll
      for (int row = 0; row < kRunKeys; row += 32 / kChunks) {
        const uint32_t to = stage.keys.AddressOf(row % 8 + lane_row, OwnByte() / 16) +
                            (first_row + run + row / 8 * 8) * S::kRowBytes;
        CopyOrClear(to, keys_ + offset + row * S::kRowBytes, true, policy);
        CopyOrClear(to + sizeof(stage.keys), values_ + offset + row * S::kRowBytes, true, policy);
      }
    }
  }

  __device__ __forceinline__ void LoadRows(Stage<S>& stage, int first_row, int64_t own,
                                           int32_t left) const {
    const uint64_t policy = Policy();
    const uint32_t key_bytes = arguments_.key_dim * S::kElementBytes;
    const uint32_t value_bytes = arguments_.value_dim * S::kElementBytes;
    const uint32_t value_pitch = arguments_.value_stride * S::kElementBytes;
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += 32 / kChunks) {
      const int row = first + LaneIndex() / kChunks;
      const uint64_t vector = __shfl_sync(kWholeWarp, own, row);
      const uint32_t to = stage.keys.AddressOf(first_row + row, OwnByte() / 16);
      CopyOrClear(to, keys_ + vector * key_bytes, row < left && OwnByte() < key_bytes, policy);
      CopyOrClear(to + sizeof(stage.keys), values_ + vector * value_pitch,
                  row < left && OwnByte() < value_bytes, policy);
    }
  }

  __device__ __forceinline__ void LoadScales(Stage<S>& stage, int first_row, int64_t own,
                                             int32_t left) const {
    const int lane = LaneIndex();
    if (lane >= kWarpKeys) return;
    const CacheLayer& cache = arguments_.caches[sequence_.cache];
    CopyOrClearFloat(&stage.key_scales[first_row + lane], cache.k_scales + own, lane < left);
    CopyOrClearFloat(&stage.value_scales[first_row + lane], cache.v_scales + own, lane < left);
  }

  // Shared keys, and those of a full item or of one of several queries' lists, may be read by other
  // blocks too.
  __device__ __forceinline__ uint64_t Policy() const {
    return CachePolicy(item_.first_member < 0 && item_.rows() < kRows &&
                       !(S::HasLists(arguments_) && sequence_.queries > 1));
  }

  const Arguments& arguments_;
  const Sequence& sequence_;
  const WorkItem& item_;
  const char* const keys_;
  const char* const values_;
  const bool in_runs_;  // Whether every kRunKeys lie together, with no padding to add.
  int32_t place_;       // This warp's first in the next stage to load.
  Address next_;        // Of this lane's key in that stage.
  int32_t later_key_;   // This lane's in the stage after it.
};

}  // namespace attnd::cuda::decode
