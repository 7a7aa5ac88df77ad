// Merges split-K partials. A unit is 128 columns of one row. One warp merges a unit that has few
// splits, and a block of four warps merges one that has many. A single block for all of an item's
// splits could take longer than the attention did: MLA's partials are 128 KiB each.
#include "kernels/gpu/kernels/merge.h"
#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/common/ptx/overlap.cuh"
#include "kernels/nvidia/common/tickets.cuh"

namespace attnd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kColumns = 4 * 32;
constexpr int kFewSplits = 8;

ATTND_SHARED int WarpsForUnit(int splits) { return splits <= kFewSplits ? 1 : kWarps; }

__global__ __launch_bounds__(32 *
                             kWarps) void MergeSplits(const __grid_constant__ Arguments arguments,
                                                      const WorkItem* merges) {
  __shared__ float2 states[kWarps][32];
  __shared__ float4 outputs[kWarps][32];
  const WorkItem item = merges[blockIdx.x];
  const Sequence sequence = arguments.sequences[item.sequence];
  const int lane = LaneIndex();
  const int warp = threadIdx.x / 32;
  const int team = WarpsForUnit(item.splits);
  const int unit = team == 1 ? blockIdx.y * kWarps + warp : blockIdx.y;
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
  const int count = present ? min(share, item.splits - first) : 0;
  Partial whole = MergePartials<kFewSplits>(arguments, item, index, column, first, count);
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

cudaError_t Launch(const Arguments& arguments, const WorkItem* merges, uint32_t count,
                   int32_t most_splits, cudaStream_t stream) {
  const cudaError_t error = AllowSharedMemory<MergeSplits>(0);
  if (error != cudaSuccess) return error;
  const int units = arguments.partials.rows * CeilDiv(arguments.value_dim, kColumns);
  const dim3 blocks(count, CeilDiv(units * WarpsForUnit(most_splits), kWarps));
  return LaunchEarly<MergeSplits>(blocks, 32 * kWarps, 0, stream, arguments, merges);
}

}  // namespace
}  // namespace attnd::cuda

cudaError_t attnd::gpu::LaunchMerge(const Arguments& arguments, const WorkItem* merges,
                                    uint32_t count, int32_t most_splits, cudaStream_t stream) {
  return cuda::Launch(arguments, merges, count, most_splits, stream);
}
