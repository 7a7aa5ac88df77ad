// A block takes 128 columns of one row, and each of its warps a quarter of the parts. One block for
// a whole set of parts could take longer than the attention did: MLA's are 128 KiB each.
#include "kernels/cuda/merge.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/parts.cuh"

namespace attnd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kColumns = 4 * 32;

__global__ __launch_bounds__(32 *
                             kWarps) void MergeParts(const __grid_constant__ Arguments arguments,
                                                     const WorkItem* merges) {
  __shared__ float2 states[kWarps][32];
  __shared__ float4 outputs[kWarps][32];
  const WorkItem item = merges[blockIdx.x];
  const Sequence sequence = arguments.sequences[item.sequence];
  const int row = blockIdx.y;
  const int lane = LaneIndex();
  const int column = blockIdx.z * kColumns + 4 * lane;
  const int warp = threadIdx.x / 32;
  const int share = CeilDiv(item.parts, kWarps);
  AwaitPrevious();
  if (row >= item.rows()) return;

  const int count = column < arguments.value_dim ? min(share, item.parts - warp * share) : 0;
  const Partial own = Merge<8>(count, [&](int part) {
    const int64_t place = PlaceOf(arguments, item, warp * share + part, row);
    const float* output = arguments.places.outputs + place * PlacePitch(arguments) + column;
    return Partial{__ldcg(&arguments.places.states[place]),
                   __ldcg(reinterpret_cast<const float4*>(output))};
  });
  states[warp][lane] = own.state;
  outputs[warp][lane] = own.output;
  __syncthreads();
  if (warp > 0 || column >= arguments.value_dim) return;
  const Partial whole = Merge<kWarps>(
      kWarps, [&](int from) { return Partial{states[from][lane], outputs[from][lane]}; });
  WriteResult(arguments, sequence, item, row, column, whole);
}

}  // namespace

cudaError_t LaunchMerge(const Arguments& arguments, const WorkItem* merges, uint32_t count,
                        cudaStream_t stream) {
  const cudaError_t error = AllowSharedMemory<MergeParts>(0);
  if (error != cudaSuccess) return error;
  const dim3 blocks(count, arguments.places.rows, CeilDiv(arguments.value_dim, kColumns));
  return LaunchEarly<MergeParts>(blocks, 32 * kWarps, 0, stream, arguments, merges);
}

}  // namespace attnd::cuda
