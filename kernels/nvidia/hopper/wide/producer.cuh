// The warpgroup that loads 16-bit K and V, as two teams with a warp for each strip of a tile. One
// team loads K and the other V, or when V lies in K, they take the tiles in turn.
#pragma once

#include "kernels/nvidia/hopper/gather.cuh"
#include "kernels/nvidia/hopper/wide/source.cuh"

namespace attnd::hopper::wide {

template <typename S>
__device__ __forceinline__ void ProduceForPair(const Rows<S>& own, const TensorMaps& maps) {
  const auto& [block, arguments, job, job_index, warp] = own;
  const WorkItem& item = job.item;
  const Schedule schedule(arguments, item);
  const int team = warp / kStrips;
  if (warp % kStrips > 0 || !ElectOne()) return;
#pragma unroll 1
  for (int32_t tile = 0; tile < schedule.tiles; ++tile) {
    const int32_t key = item.keys.begin + tile * kKeys;
    const uint32_t use = kQueryUses + (team == 0 ? schedule.KeyUse(tile) : schedule.ValueUse(tile));
    LoadRowsForPair<kKeys, kValueDim>(block.Buffer(use), maps.tiles[team],
                                      job.sequence.key_row + key, min(kKeys, item.keys.end - key),
                                      item.kv_head, block.tile_ring.AwaitEmpty(use));
  }
}

// Loads a strip whose vectors lie together from `first` on, and arrives at `filled`.
__device__ __forceinline__ void LoadStrip(const char* strip, const CUtensorMap& map, uint32_t first,
                                          bool tail, uint64_t policy, Barrier& filled) {
  // The lane is added for the same reason as in Descriptor.
  const uint32_t to = cuda::Uniform(SharedAddress(strip) + cuda::LaneIndex());
  const uint32_t barrier = cuda::Uniform(filled.address() + cuda::LaneIndex());
  if (!ElectOne()) return filled.Arrive();
  filled.ArriveAndExpect((kPieces + tail) * kStripRows * kPieceRowBytes);
#pragma unroll
  for (int piece = 0; piece <= kPieces; ++piece) {
    if (piece == kPieces && !tail) break;
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to + piece * kPieceBytes),
        "l"(&map), "r"(piece * kSwizzleElements), "r"(first), "r"(barrier), "l"(policy)
        : "memory");
  }
}

template <typename S>
__device__ __forceinline__ void Produce(const Rows<S>& rows, const TensorMaps& maps) {
  const auto& [block, arguments, job, job_index, warp] = rows;
  const Schedule schedule(arguments, job.item);
  const Source source(arguments, job);
  const int team = warp / kStrips;
  const int first_row = warp % kStrips * kStripRows;
  const bool values = team == 1 && !schedule.v_in_k;
  const uint32_t bytes = 2 * source.Dim(values);
  const bool boxed = maps.boxed && source.cache == 0;
#pragma unroll 1
  for (int32_t tile = schedule.v_in_k ? team : 0; tile < schedule.tiles;
       tile += 1 + schedule.v_in_k) {
    const int32_t place = tile * kKeys + first_row + cuda::LaneIndex() % kStripRows;
    const uint32_t own = source.VectorOf(source.KeyAt(place));
    const uint32_t first = cuda::Uniform(own);
    const uint32_t use = job.first_use + (values ? schedule.ValueUse(tile) : schedule.KeyUse(tile));
    Barrier& filled = block.tile_ring.AwaitEmpty(use);
    if (boxed && LieTogether<kStripRows>(own) && first < kMostPageVectors) {
      LoadStrip(block.Buffer(use) + first_row * kPieceRowBytes, maps.tiles[values], first,
                bytes > 2 * kValueDim, cuda::CachePolicy(source.IsReadOnce()), filled);
    } else {
      // The other team's copies into this buffer are long over, but compute-sanitizer must see it.
      if (use >= S::kStages) block.tile_ring.AwaitFull(use - S::kStages);
      Gatherer<kKeys, S::kKeyDim> gatherer(block.Buffer(use), filled);
      gatherer.template Copy<kStripRows>(first_row, {source.Vectors(values), bytes, bytes}, own,
                                         {0, kStripRows});
      gatherer.PublishWhenCopied();
      if (cuda::LaneIndex() > 0) filled.Arrive();
    }
  }
}

}  // namespace attnd::hopper::wide
