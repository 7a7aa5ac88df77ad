// Merges split-K partials. A unit is some columns of one row, and the threads that it gets depend
// on its splits, so that each has about eight loads in flight. A single block for all of an item's
// splits could take longer than the attention did: MLA's partials are 128 KiB each.
#include <algorithm>

#include "kernels/gpu/kernels/merge.h"
#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/common/ptx/overlap.cuh"
#include "kernels/nvidia/common/tickets.cuh"

namespace attnd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kLoads = 8;
constexpr int kColumns = 4 * 32;  // Of a unit that has a warp or more.
constexpr int kFewColumns = 64;   // Of a unit that has part of a warp.

// The merges whose units get equally many threads. Blocks that only find that they have no work
// take as long as the others, so each band has its own number of blocks for a merge.
enum BandName { kManySplits, kUpToEight, kUpToFour, kTwo, kBands };

struct Band {
  uint32_t first_merge;
  uint32_t first_block;
  uint32_t blocks_for_merge;
};

struct Bands {
  Band of[kBands];
};

// A unit has a warp, or with more than kLoads splits, the block.
__device__ __forceinline__ void MergeInWarps(const Arguments& arguments, const WorkItem& item,
                                             const Sequence& sequence, int block) {
  __shared__ float2 states[kWarps][32];
  __shared__ float4 outputs[kWarps][32];
  const int lane = LaneIndex();
  const int warp = threadIdx.x / 32;
  const int team = item.splits <= kLoads ? 1 : kWarps;
  const int unit = team == 1 ? block * kWarps + warp : block;
  const int units_in_row = CeilDiv(arguments.value_dim, kColumns);
  const int index = unit / units_in_row;
  const int column = unit % units_in_row * kColumns + 4 * lane;
  const bool present = index < item.rows() && column < arguments.value_dim;
  const int share = CeilDiv(item.splits, team);
  const int first = team == 1 ? 0 : warp * share;
  const Row row(arguments, sequence, item, index);
  AwaitPrevious();
  // After a cancellation the partials may hold another call's results.
  const bool cancelled = IsCancelled(arguments);
  const RowPartials partials(arguments, item, index, column, first);
  Partial whole = Merge<kLoads>(present ? min(share, item.splits - first) : 0, [&](int split) {
    return Partial{partials.State(split), partials.Output(split)};
  });
  if (team > 1) {
    states[warp][lane] = whole.state;
    outputs[warp][lane] = whole.output;
    __syncthreads();
    if (warp > 0) return;
    whole = Merge<kWarps>(
        kWarps, [&](int from) { return Partial{states[from][lane], outputs[from][lane]}; });
  }
  if (present && !cancelled) WriteResult(arguments, sequence, item, row, column, whole);
}

ATTND_SHARED constexpr int LanesFor(int splits) { return kFewColumns / 4 * splits / kLoads; }

// For 16-bit rows of whole units with at most `Splits`. A thread takes several quads of columns.
// Its code is short, since fetching it is much of its time.
template <int Splits>
__device__ __forceinline__ void MergeInLanes(const Arguments& arguments, const WorkItem& item,
                                             const Sequence& sequence, int block) {
  constexpr int kQuads = kLoads / Splits;
  constexpr int kLanes = LanesFor(Splits);
  const uint32_t unit = (block * kThreads + threadIdx.x) / kLanes;
  const uint32_t units_in_row = arguments.value_dim / kFewColumns;
  const int index = unit / units_in_row;
  const int column = unit % units_in_row * kFewColumns + threadIdx.x % kLanes * 4;
  const Row row(arguments, sequence, item, index);
  const int64_t vector = row.Vector(arguments, sequence);
  const RowPartials partials(arguments, item, index, column, 0);
  AwaitPrevious();
  if (index >= item.rows()) return;
  const bool cancelled = IsCancelled(arguments);
  float2 states[Splits];
  float4 outputs[Splits][kQuads] = {};
#pragma unroll
  for (int split = 0; split < Splits; ++split) {
    const bool present = split < 2 || split < item.splits;
    states[split] = present ? partials.State(split) : Partial().state;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if (present) outputs[split][quad] = partials.Output(split, 4 * kLanes * quad);
    }
  }
  if (cancelled) return;
  const auto merge = [&](int quad) {
    return Merge<Splits>(Splits,
                         [&](int split) { return Partial{states[split], outputs[split][quad]}; });
  };
  const RowResult result = row.Finish(arguments, item, merge(0).state);
  if (column == 0) arguments.lse[vector] = result.lse;
  uint2* out = static_cast<uint2*>(arguments.out) + (vector * arguments.value_dim + column) / 4;
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    const float4 sum = merge(quad).output;
    out[kLanes * quad] = {PackOutput(arguments, sum.x * result.factor, sum.y * result.factor),
                          PackOutput(arguments, sum.z * result.factor, sum.w * result.factor)};
  }
}

// Without the bands that take whole warps, it needs fewer registers, and more blocks run at once.
template <bool Warps>
__global__ __launch_bounds__(kThreads, Warps ? 6 : 8) void MergeSplits(
    const __grid_constant__ Arguments arguments, const WorkItem* merges,
    const __grid_constant__ Bands bands) {
  int name = 0;
#pragma unroll
  for (int i = 1; i < kBands; ++i) name += blockIdx.x >= bands.of[i].first_block;
  const Band& band = bands.of[name];
  const uint32_t in_band = blockIdx.x - band.first_block;
  const WorkItem item = merges[band.first_merge + in_band / band.blocks_for_merge];
  const Sequence sequence = arguments.sequences[item.sequence];
  const int block = in_band % band.blocks_for_merge;
  if (name == kTwo) return MergeInLanes<2>(arguments, item, sequence, block);
  if (name == kUpToFour || !Warps) return MergeInLanes<4>(arguments, item, sequence, block);
  MergeInWarps(arguments, item, sequence, block);
}

cudaError_t Launch(const Arguments& arguments, std::span<const WorkItem> merges,
                   const WorkItem* on_device, cudaStream_t stream) {
  const bool in_lanes = arguments.dtype != DType::kF32 && arguments.value_dim % kFewColumns == 0;
  const int warps = CeilDiv(arguments.value_dim, kColumns);
  const int units = CeilDiv(arguments.value_dim, kFewColumns);
  const struct {
    int least_splits;
    int threads_for_row;
  } needs[kBands] = {{kLoads + 1, kThreads * warps},
                     {in_lanes ? 5 : 2, 32 * warps},
                     {3, LanesFor(4) * units},
                     {2, LanesFor(2) * units}};
  Bands bands;
  uint32_t blocks = 0;
  auto first = merges.begin();
  for (int name = 0; name < kBands; ++name) {
    const auto end = std::partition_point(first, merges.end(), [&](const WorkItem& merge) {
      return merge.splits >= needs[name].least_splits;
    });
    const uint32_t each = CeilDiv(arguments.partials.rows * needs[name].threads_for_row, kThreads);
    bands.of[name] = {static_cast<uint32_t>(first - merges.begin()), blocks, each};
    blocks += static_cast<uint32_t>(end - first) * each;
    first = end;
  }
  const auto launch = [&]<auto Kernel>() {
    const cudaError_t error = AllowSharedMemory<Kernel>(0);
    if (error != cudaSuccess) return error;
    return LaunchEarly<Kernel>(blocks, kThreads, 0, stream, arguments, on_device, bands);
  };
  return bands.of[kUpToFour].first_block > 0 ? launch.operator()<MergeSplits<true>>()
                                             : launch.operator()<MergeSplits<false>>();
}

}  // namespace
}  // namespace attnd::cuda

cudaError_t attnd::gpu::LaunchMerge(const Arguments& arguments, std::span<const WorkItem> merges,
                                    const WorkItem* on_device, cudaStream_t stream) {
  return cuda::Launch(arguments, merges, on_device, stream);
}
