// The shared memory of the wide kernel, and the warps that fill it with K and V.
#pragma once

#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/hopper/gather.cuh"

namespace attnd::hopper::wide {

inline constexpr int kRows = 64;
inline constexpr int kKeys = 64;
inline constexpr int kValueDim = 512;
inline constexpr int kScoreWarps = 4;
inline constexpr int kValueWarps = 8;

// 64 rows need 128 KiB of K and V for each 8.4 MFLOP, which is more than L2 gives. So where TMA can
// load them, a pair of blocks takes 128 rows, and each sends half of every tile to both.
template <typename Element, bool Paired>
struct Shape {
  using T = Element;
  static constexpr bool kPaired = Paired;
  static constexpr int kBlocks = Paired ? 2 : 1;
  static constexpr int kKeyDim = Paired ? 512 : 576;
};

struct TensorMaps {
  CUtensorMap tiles[2];  // K and V, for a pair.
  CUtensorMap latents;   // The first cache, if `boxed_latents`.
  bool boxed_latents;
};

// There is room for two tiles: one of K and one of V, or when V lies in K, two of K in turn.
struct Schedule {
  __device__ Schedule(const cuda::Arguments& arguments, const WorkItem& item)
      : v_in_k(arguments.v_in_k), tiles(cuda::Uniform(CeilDiv(item.keys.size(), kKeys))) {}

  __device__ int KeyBuffer(int32_t tile) const { return v_in_k ? tile % 2 : 0; }
  __device__ int ValueBuffer(int32_t tile) const { return v_in_k ? tile % 2 : 1; }
  __device__ uint32_t UseOf(int32_t tile) const { return v_in_k ? tile / 2 : tile; }

  const bool v_in_k;
  const int32_t tiles;
};

template <typename S>
struct Block {
  alignas(1024) char queries[kRows * S::kKeyDim * 2];
  char buffers[2][kKeys * S::kKeyDim * 2];
  char probabilities[kRows * kKeys * 2];
  float decays[kRows];   // The factors that rescale the earlier tiles' output.
  float factors[kRows];  // The factors that normalise each row's output.
  WorkItem item;
  Sequence sequence;
  Ring<1> buffer_rings[2];
  Ring<1> weight_ring;
  Barrier queries_loaded;
  Barrier finished;
  bool cancelled;

  __device__ __forceinline__ void Init(bool v_in_k) {
    constexpr int kFillers = S::kPaired ? 1 : 2;
    buffer_rings[0].Init(kFillers, S::kBlocks * (v_in_k ? kValueWarps : kScoreWarps));
    buffer_rings[1].Init(kFillers, S::kBlocks * kValueWarps);
    weight_ring.Init(32 * kScoreWarps, 32 * kValueWarps);
    queries_loaded.Init(kScoreWarps);
    finished.Init(32 * kScoreWarps);
    FenceForCopies();
  }

  // Called by each warp that has done with a buffer.
  __device__ __forceinline__ void Release(int buffer) {
    Barrier& emptied = buffer_rings[buffer].emptied[0];
    if (cuda::LaneIndex() >= S::kBlocks) return;
    S::kPaired ? emptied.ArriveIn(cuda::LaneIndex()) : emptied.Arrive();
  }
};

// Warps 0 and 1 fill buffer 0, and warps 2 and 3 buffer 1.
template <typename S>
__device__ __forceinline__ void Produce(Block<S>& block, const cuda::Arguments& arguments,
                                        const TensorMaps& maps, const Sequence& sequence,
                                        const WorkItem& item, int warp) {
  const Schedule schedule(arguments, item);
  const int buffer = warp / 2;
  Ring<1>& ring = block.buffer_rings[buffer];
  if constexpr (S::kPaired) {
    if (warp % 2 == 1 || cuda::LaneIndex() > 0) return;
    for (int32_t tile = 0; tile < schedule.tiles; ++tile) {
      const int32_t key = item.keys.begin + tile * kKeys;
      LoadRowsForPair<kKeys, S::kKeyDim>(block.buffers[buffer], maps.tiles[buffer],
                                         sequence.key_row + key, min(kKeys, item.keys.end - key),
                                         item.kv_head, ring.AwaitEmpty(tile));
    }
  } else {
    const CacheLayer& cache = arguments.caches[sequence.cache];
    const bool keys = schedule.v_in_k || buffer == 0;
    const uint32_t bytes = 2 * (keys ? arguments.key_dim : arguments.value_dim);
    const Vectors vectors{keys ? cache.k : cache.v, bytes, bytes};
    const bool boxed =
        maps.boxed_latents && sequence.cache == 0 && item.keys.begin % kPageBoxRows == 0;
    const int first_row = warp % 2 * 32;
    const int step = schedule.v_in_k ? 2 : 1;
    const int32_t first_tile = schedule.v_in_k ? buffer : 0;
    for (int32_t tile = first_tile; tile < schedule.tiles; tile += step) {
      const int32_t key = item.keys.begin + tile * kKeys + first_row;
      const uint32_t own = arguments.layout.VectorOf(
          sequence, min(key + cuda::LaneIndex(), item.keys.end - 1), item.kv_head);
      const uint32_t box = __shfl_sync(cuda::kWholeWarp, own, kPageBoxRows * cuda::LaneIndex());
      Gatherer<kKeys, S::kKeyDim> gatherer(block.buffers[buffer],
                                           ring.AwaitEmpty(schedule.UseOf(tile)));
      if (__all_sync(cuda::kWholeWarp,
                     boxed && key + 32 <= item.keys.end && own < kMostPageVectors)) {
        gatherer.template LoadBoxes<2>(first_row, maps.latents, box);
      } else {
        gatherer.template Copy<32>(first_row, vectors, own, {0, item.keys.end - key});
      }
      gatherer.Publish();
    }
  }
}

}  // namespace attnd::hopper::wide
