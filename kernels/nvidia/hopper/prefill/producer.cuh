// The warps that feed the prefill kernels: one takes items and loads Q, one loads K and one loads
// V.
#pragma once

#include "kernels/nvidia/common/row.cuh"
#include "kernels/nvidia/common/tickets.cuh"
#include "kernels/nvidia/hopper/gather.cuh"
#include "kernels/nvidia/hopper/prefill/pack.h"
#include "kernels/nvidia/hopper/prefill/pipeline.cuh"

namespace attnd::hopper {

// The next item is taken when this many key tiles are left to load. That is early enough to hide
// the ticket, the item and its Q, and late enough that blocks end together.
inline constexpr int kLookaheadTiles = 3;

__device__ __forceinline__ bool ReadsPages(const cuda::Arguments& arguments) {
  return arguments.layout.page_size > 0 && !arguments.packed.tile_offsets;
}

template <typename S>
__device__ __forceinline__ void Describe(Job<S::kRows>& job, const cuda::Arguments& arguments) {
  const WorkItem& item = job.item;
  const int32_t* packed = arguments.packed.tile_offsets;
  // Packed fp8 tiles have fixed boundaries, and a box must not cross a page's edge.
  const int32_t alignment = S::kFp8 ? S::kKeys : (ReadsPages(arguments) ? kPageBoxRows : 1);
  job.first_key = item.keys.size() > 0 ? item.keys.begin & -alignment : item.keys.begin;
  job.tiles = max(1, CeilDiv(item.keys.end - job.first_key, S::kKeys));
  job.key_row = packed ? packed[item.sequence] * cuda::Packed::kKeys : job.sequence.key_row;
  job.sink = arguments.sinks ? arguments.sinks[item.first_head] : kNoScore;
  if constexpr (S::kModified) {
    job.scale = cuda::ScaleOf(arguments, item);
    job.cap = PolynomialSoftcap(job.scale, arguments.softcap, arguments.alibi_slopes != nullptr);
    job.slope = arguments.alibi_slopes ? arguments.alibi_slopes[item.first_head] : 0;
    job.value_scale = arguments.value_scales ? arguments.value_scales[item.kv_head] : 1;
  }
}

// Run by a whole warp.
template <typename S>
__device__ __forceinline__ void ProduceJobs(Pipeline<S>& pipeline, const cuda::Arguments& arguments,
                                            const CUtensorMap& q) {
  const int lane = cuda::LaneIndex();
  uint32_t ticket = pipeline.first_ticket;
  uint32_t steps = 0;
  for (uint32_t index = 0;; ++index) {
    Job<S::kRows>& job = pipeline.jobs[index % 2];
    Barrier& ready = pipeline.job_ring.AwaitEmpty(index);
    if (ticket >= arguments.item_count) {
      if (lane == 0) job.tiles = 0;
      ready.Arrive();
      return;
    }
    const auto load_queries = [&](Barrier& filled) {
      LoadRows<S::kRows, S::kKeyDim>(pipeline.QueryChunk(index, 0, 0), q,
                                     job.sequence.query_row + job.item.first_query,
                                     job.item.queries, job.item.first_head, filled);
    };
    if (lane == 0) {
      job.item = arguments.items[ticket];
      job.sequence = arguments.sequences[job.item.sequence];
      if constexpr (S::kDoubleBufferedQ) load_queries(pipeline.query_ring.filled[index % 2]);
      Describe<S>(job, arguments);
    }
    __syncwarp();
#pragma unroll 1
    for (int row = lane; row < S::kRows; row += 32) {
      const int32_t query = job.item.first_query + min(row, job.item.queries - 1);
      job.row_keys[row] = arguments.visibility.KeysOf(job.sequence, query).Within(job.item.keys);
    }
    ready.Arrive();

    if (lane == 0) {
      if constexpr (!S::kDoubleBufferedQ) load_queries(pipeline.query_ring.AwaitEmpty(index));
      steps += cuda::StepsOf(job.item, S::kKeys);
      pipeline.job_wanted.Wait(index % 2);
      ticket = cuda::NextTicket(arguments, steps);
    }
    ticket = __shfl_sync(cuda::kWholeWarp, ticket, 0);
  }
}

// Fills the ring of K or of V.
template <typename S, bool Keys>
class TileProducer {
 public:
  __device__ __forceinline__ TileProducer(Pipeline<S>& pipeline, const cuda::Arguments& arguments)
      : pipeline_(pipeline), arguments_(arguments) {}

  // Run by one thread, for K and V that are contiguous or packed.
  __device__ __forceinline__ void Copy(const CUtensorMap& map) {
    if (!S::kFp8) PrefetchMap(map);
    for (uint32_t index = 0;; ++index) {
      const Job<S::kRows>& job = pipeline_.AwaitJob(index);
      const int32_t tiles = job.tiles;
      if (tiles == 0) return;
      int32_t row = job.key_row + job.first_key;
      const int32_t end = job.key_row + job.item.keys.end;
      const int32_t head = job.item.kv_head;
      pipeline_.job_ring.Release(index);
#pragma unroll 1
      for (int32_t tile = 0; tile < tiles; ++tile, ++use_, row += S::kKeys) {
        if (Keys && tile == max(0, tiles - kLookaheadTiles)) pipeline_.job_wanted.Arrive();
        Barrier& filled = ring().AwaitEmpty(use_);
        if (row == end) {
          filled.Arrive();  // The stage keeps what it held, and the consumers discard their output.
        } else if constexpr (S::kFp8) {
          const Fp8Tile& packed = Fp8TileOf(arguments_, row / S::kKeys, head);
          if (Keys)
            LoadBytes(&pipeline_.tile_scales[ring().StageOf(use_)], &packed.scales, 16, filled);
          LoadBytes(stage(), Keys ? packed.keys : packed.values, sizeof(packed.keys), filled);
          filled.Arrive();
        } else {
          LoadRows<S::kKeys, kDim>(stage(), map, row, min(S::kKeys, end - row), head, filled);
        }
      }
    }
  }

  // Run by a whole warp, for pages. A tile's pages are looked up before its stage is free.
  __device__ __forceinline__ void Gather(const CUtensorMap& map, bool has_map) {
    const bool leads = cuda::LaneIndex() == 0;
    for (uint32_t index = 0;; ++index) {
      const Job<S::kRows>& job = pipeline_.AwaitJob(index);
      if (job.tiles == 0) return;
      const KeyRange keys = job.item.keys;
      const bool boxed = has_map && job.sequence.cache == 0;
      int32_t key = job.first_key;
#pragma unroll 1
      for (int32_t left = job.tiles; left > 0; --left, ++use_, key += S::kKeys) {
        if (Keys && leads && left == min(job.tiles, kLookaheadTiles)) pipeline_.job_wanted.Arrive();
        const bool whole = boxed && key >= keys.begin && key + S::kKeys <= keys.end;
        const uint32_t own =
            whole ? VectorOf(job, key + kPageBoxRows * cuda::LaneIndex(), key + S::kKeys)
                  : kMostPageVectors;
        if (__all_sync(cuda::kWholeWarp, own < kMostPageVectors)) {
          Gatherer<S::kKeys, kDim> gatherer(stage(), ring().AwaitEmpty(use_));
          gatherer.template LoadBoxes<S::kKeys / kPageBoxRows>(0, map, own);
          gatherer.Publish();
        } else {
          CopyTile(job, key);
        }
      }
      __syncwarp();
      if (leads) pipeline_.job_ring.Release(index);
    }
  }

 private:
  static constexpr int kDim = Keys ? S::kKeyDim : S::kValueDim;
  static constexpr int kBatches = CeilDiv(S::kKeys, 32);

  __device__ __forceinline__ auto& ring() {
    return Keys ? pipeline_.key_ring : pipeline_.value_ring;
  }

  __device__ __forceinline__ char* stage() {
    return Keys ? pipeline_.keys[ring().StageOf(use_)] : pipeline_.values[ring().StageOf(use_)];
  }

  // The vector of the item's key before `end` that is nearest to `key`. There must be one.
  __device__ __forceinline__ uint32_t VectorOf(const Job<S::kRows>& job, int32_t key,
                                               int32_t end) const {
    const KeyLayout& layout = arguments_.layout;
    const uint32_t page_size = layout.page_size;
    const uint32_t nearest = Clamp(key, job.item.keys.begin, end - 1);
    return layout.VectorAt(__ldg(&layout.pages[job.sequence.first_page + nearest / page_size]),
                           nearest % page_size, job.item.kv_head);
  }

  __device__ __forceinline__ void CopyTile(const Job<S::kRows>& job, int32_t key) {
    const KeyRange keys = job.item.keys;
    uint32_t own[kBatches] = {};
    if (keys.size() > 0) {
#pragma unroll
      for (int i = 0; i < kBatches; ++i)
        own[i] = VectorOf(job, key + 32 * i + cuda::LaneIndex(), keys.end);
    }
    const CacheLayer& cache = arguments_.caches[job.sequence.cache];
    const Vectors vectors{Keys ? cache.k : cache.v,
                          2u * (Keys ? arguments_.key_dim : arguments_.value_dim),
                          2u * (Keys ? arguments_.key_dim : arguments_.value_stride)};
    Gatherer<S::kKeys, kDim> gatherer(stage(), ring().AwaitEmpty(use_));
#pragma unroll
    for (int row = 0; row < S::kKeys; row += 32) {
      const KeyRange wanted{keys.begin - key - row, keys.end - key - row};
      row + 32 <= S::kKeys ? gatherer.template Copy<32>(row, vectors, own[row / 32], wanted)
                           : gatherer.template Copy<16>(row, vectors, own[row / 32], wanted);
    }
    gatherer.Publish();
  }

  Pipeline<S>& pipeline_;
  const cuda::Arguments& arguments_;
  uint32_t use_ = 0;
};

}  // namespace attnd::hopper
