#include <algorithm>

#include "kernels/nvidia/ampere/general.h"
#include "kernels/nvidia/common/widen.h"
#include "kernels/nvidia/cudnn/passes.h"

namespace attnd::cudnn {
namespace {

constexpr int kThreads = 256;
// Below this, the rounding changes a probability by a thousandth, and changes all of a row's
// probabilities alike.
constexpr float kLargeLse = 1e4;

// A thread takes an entry of the starts, and an item. A sequence's first item gives its counts.
__global__ void FillLists(const __grid_constant__ cuda::Arguments arguments, Lists lists,
                          int64_t query_rows, int64_t key_rows) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index == 0) *lists.tickets = arguments.item_count;
  if (index < lists.pitch) {
    const bool real = index < arguments.sequence_bytes / sizeof(Sequence);
    const int64_t query =
        (real ? arguments.sequences[index].query_row : query_rows) * arguments.q_heads;
    const int64_t key = (real ? cuda::ContiguousKeysOf(arguments, index).first_row : key_rows) *
                        arguments.layout.kv_heads;
    const int64_t starts[Lists::kTensors] = {query * arguments.key_dim, key * arguments.key_dim,
                                             key * arguments.value_dim, query * arguments.value_dim,
                                             query};
    for (int tensor = 0; tensor < Lists::kTensors; ++tensor) {
      lists.starts[tensor * lists.pitch + index] = starts[tensor];
    }
  }
  if (index >= arguments.item_count) return;
  const WorkItem item = arguments.items[index];
  if (item.first_query != 0 || item.first_head != 0) return;
  lists.counts[item.sequence] = arguments.sequences[item.sequence].queries;
  lists.counts[lists.pitch + item.sequence] = arguments.sequences[item.sequence].keys;
}

// A warp takes an item.
__global__ void FindLargeScores(const __grid_constant__ cuda::Arguments arguments, Lists lists) {
  const uint32_t index = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (index >= arguments.item_count) return;
  const WorkItem item = arguments.items[index];
  const int64_t first_row = arguments.sequences[item.sequence].query_row;
  bool large = false;
  for (int row = threadIdx.x % 32; row < item.rows(); row += 32) {
    const float lse =
        arguments.lse[(first_row + item.QueryOf(row)) * arguments.q_heads + item.HeadOf(row)];
    large |= !(fabsf(lse) < kLargeLse);
  }
  if (__any_sync(~0U, large) && threadIdx.x % 32 == 0) {
    lists.to_repair[atomicSub(lists.tickets, 1) - 1] = item;
  }
}

}  // namespace

cudaError_t LaunchLists(const Problem& problem, const cuda::Arguments& arguments,
                        const Lists& lists, cudaStream_t stream) {
  const cudaError_t error =
      cudaMemsetAsync(lists.counts, 0, 2 * lists.pitch * sizeof(int32_t), stream);
  if (error != cudaSuccess) return error;
  const int64_t threads = std::max<int64_t>(lists.pitch, arguments.item_count);
  const int64_t key_rows =
      problem.paged() ? int64_t{arguments.packed.count} * cuda::Packed::kKeys : problem.key_rows();
  FillLists<<<CeilDiv<int64_t>(threads, kThreads), kThreads, 0, stream>>>(
      arguments, lists, problem.query_rows(), key_rows);
  return cudaGetLastError();
}

cudaError_t LaunchRepair(const Problem& problem, const cuda::Arguments& arguments,
                         const Lists& lists, cudaStream_t stream) {
  constexpr uint32_t kMostBlocks = 256;
  FindLargeScores<<<CeilDiv<uint32_t>(arguments.item_count, kThreads / 32), kThreads, 0, stream>>>(
      arguments, lists);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) return error;
  // Blocks take every item by ticket, until none is left.
  cuda::Arguments again = arguments;
  again.items = lists.to_repair;
  again.tickets = lists.tickets;
  again.resident = 0;
  again.slice_steps = UINT32_MAX;
  return cuda::GeneralKernel().launch(problem, again, std::min(arguments.item_count, kMostBlocks),
                                      stream);
}

}  // namespace attnd::cudnn
