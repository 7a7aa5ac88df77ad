// The warps that load K and V for the prefill kernels, one for each.
#pragma once

#include "kernels/nvidia/hopper/gather.cuh"
#include "kernels/nvidia/hopper/prefill/jobs.cuh"
#include "kernels/nvidia/hopper/prefill/pack.h"

namespace attnd::hopper {

// Fills the ring of K or of V.
template <typename S, bool Keys>
class TileProducer {
 public:
  __device__ __forceinline__ TileProducer(Pipeline<S>& pipeline, const cuda::Arguments& arguments)
      : pipeline_(pipeline), arguments_(arguments) {}

  // Run by one thread, for K and V that are contiguous or packed.
  __device__ __forceinline__ void Copy(const KeyMaps& maps) {
    if (!S::kFp8) PrefetchMap(maps.whole);
    for (uint32_t index = 0;; ++index) {
      const Job& job = pipeline_.AwaitJob(index);
      const int32_t tiles = job.tiles;
      if (tiles == 0) return;
      int32_t row = job.key_row + job.first_key;
      const int32_t end = job.key_row + job.item.keys.end;
      const int32_t head = job.item.kv_head;
      pipeline_.job_ring.Release(index);
#pragma unroll 1
      for (int32_t left = tiles; left > 0; --left, ++use_, row += S::kKeys) {
        if (Keys && left == min(tiles, kLookaheadTiles)) pipeline_.job_wanted.Arrive();
        Barrier& filled = ring().AwaitEmpty(use_);
        if constexpr (S::kFp8) {
          if (row != end) LoadPacked(Fp8TileOf(arguments_, row / S::kKeys, head), filled);
        } else if (row + S::kKeys <= end) {
          filled.Expect(S::kKeys * kDim * 2);
          SendRows<S::kKeys, kDim>(SharedAddress(stage()), maps.whole,
                                   RowBox(row, S::kKeys, 0, head), filled);
        } else {
#pragma unroll 1
          for (int box = 0; row + box < end; box += kPageBoxRows) {
            const int clip = max(0, row + box + kPageBoxRows - end);
            LoadClipped(box, maps, RowBox(row + box, kPageBoxRows, clip, head), filled);
          }
        }
        filled.Arrive();
      }
    }
  }

  // Run by a whole warp, for pages. A tile's pages are looked up before its stage is free.
  __device__ __forceinline__ void Gather(const KeyMaps& maps, bool has_maps) {
    const bool leads = cuda::LaneIndex() == 0;
    if (has_maps && leads) PrefetchMap(maps.whole);
    for (uint32_t index = 0;; ++index) {
      const Job& job = pipeline_.AwaitJob(index);
      if (job.tiles == 0) return;
      const KeyRange keys = job.item.keys;
      // A box can be clipped at one end only.
      const bool boxed = has_maps && job.sequence.cache == 0 && keys.size() > 0 &&
                         (keys.begin == job.first_key || keys.end >= job.first_key + kPageBoxRows);
      int32_t key = job.first_key;
#pragma unroll 1
      for (int32_t left = job.tiles; left > 0; --left, ++use_, key += S::kKeys) {
        if (Keys && leads && left == min(job.tiles, kLookaheadTiles)) pipeline_.job_wanted.Arrive();
        const int32_t last_box = (min(key + S::kKeys, keys.end) - 1) & -kPageBoxRows;
        const uint32_t own =
            boxed ? VectorOf(job, min(key + kPageBoxRows * cuda::LaneIndex(), last_box))
                  : kMostPageVectors;
        if (!__all_sync(cuda::kWholeWarp, own >= kPageBoxRows && own < kMostPageVectors)) {
          CopyTile(job, key);
        } else if (key >= keys.begin && key + S::kKeys <= keys.end) {
          Gatherer<S::kKeys, kDim> gatherer(stage(), ring().AwaitEmpty(use_));
          gatherer.template LoadBoxes<S::kKeys / kPageBoxRows>(0, maps.whole, own);
          gatherer.PublishWhenCopied();
        } else {
          LoadEdge(maps, own, {keys.begin - key, min(keys.end - key, S::kKeys)});
        }
      }
      __syncwarp();
      if (leads) pipeline_.job_ring.Release(index);
    }
  }

 private:
  static constexpr int kDim = Keys ? S::kKeyStageDim : S::kValueStageDim;
  static constexpr int kBatches = CeilDiv(S::kKeys, 32);

  __device__ __forceinline__ auto& ring() {
    return Keys ? pipeline_.key_ring : pipeline_.value_ring;
  }

  __device__ __forceinline__ char* stage() {
    return Keys ? pipeline_.keys[ring().StageOf(use_)] : pipeline_.values[ring().StageOf(use_)];
  }

  __device__ __forceinline__ void LoadPacked(const Fp8Tile& packed, Barrier& filled) {
    if (Keys) LoadBytes(&pipeline_.tile_scales[ring().StageOf(use_)], &packed.scales, 16, filled);
    LoadBytes(stage(), Keys ? packed.keys : packed.values, sizeof(packed.keys), filled);
  }

  // Loads the box at `row` of the stage. TMA takes 5 ns for each row of zeros, so boxes past the
  // item's keys are not loaded at all.
  __device__ __forceinline__ void LoadClipped(int row, const KeyMaps& maps, BoxPlace place,
                                              Barrier& filled) {
    filled.Expect(kPageBoxRows * kDim * 2);
    SendRows<S::kKeys, kDim>(SharedAddress(stage()) + row * kPieceRowBytes, maps.clipped, place,
                             filled);
  }

  // Loads the `wanted` rows of a tile of pages. Lane i has the number of box i's first vector.
  __device__ __forceinline__ void LoadEdge(const KeyMaps& maps, uint32_t own, KeyRange wanted) {
    Barrier& filled = ring().AwaitEmpty(use_);
#pragma unroll 1
    for (int row = 0; row < wanted.end; row += kPageBoxRows) {
      const int32_t first = __shfl_sync(cuda::kWholeWarp, own, row / kPageBoxRows) - kPageBoxRows;
      const int clip = row < wanted.begin ? -wanted.begin : max(0, row + kPageBoxRows - wanted.end);
      if (ElectOne()) LoadClipped(row, maps, RowBox(first, kPageBoxRows, clip, 0), filled);
    }
    __syncwarp();
    if (ElectOne()) filled.Arrive();
  }

  __device__ __forceinline__ uint32_t VectorOf(const Job& job, uint32_t key) const {
    const KeyLayout& layout = arguments_.layout;
    const uint32_t page_size = layout.page_size;
    return layout.VectorAt(__ldg(&layout.pages[job.sequence.first_page + key / page_size]),
                           key % page_size, job.item.kv_head);
  }

  __device__ __forceinline__ void CopyTile(const Job& job, int32_t key) {
    const KeyRange keys = job.item.keys;
    uint32_t own[kBatches] = {};
    if (keys.size() > 0) {
#pragma unroll
      for (int i = 0; i < kBatches; ++i) {
        own[i] = VectorOf(job, Clamp(key + 32 * i + cuda::LaneIndex(), keys.begin, keys.end - 1));
      }
    }
    const CacheLayer& cache = arguments_.caches[job.sequence.cache];
    const Vectors vectors{Keys ? cache.k : cache.v,
                          2u * (Keys ? arguments_.key_dim : arguments_.value_dim),
                          2u * (Keys ? arguments_.key_dim : arguments_.value_stride)};
    Gatherer<S::kKeys, kDim> gatherer(stage(), ring().AwaitEmpty(use_));
    if (key >= keys.begin && key + S::kKeys <= keys.end && vectors.bytes == 2 * kDim) {
#pragma unroll
      for (int row = 0; row < S::kKeys; row += 32) {
        row + 32 <= S::kKeys ? gatherer.template Copy<32, true>(row, vectors, own[row / 32], {})
                             : gatherer.template Copy<16, true>(row, vectors, own[row / 32], {});
      }
    } else {
#pragma unroll 1
      for (int row = 0; row < min(S::kKeys, keys.end - key); row += 16) {
        uint32_t batch = own[0];
#pragma unroll
        for (int i = 1; i < kBatches; ++i) batch = row / 32 == i ? own[i] : batch;
        gatherer.template Copy<16>(row, vectors,
                                   __shfl_down_sync(cuda::kWholeWarp, batch, row % 32),
                                   {keys.begin - key - row, keys.end - key - row});
      }
    }
    gatherer.PublishWhenCopied();
  }

  Pipeline<S>& pipeline_;
  const cuda::Arguments& arguments_;
  uint32_t use_ = 0;
};

}  // namespace attnd::hopper
