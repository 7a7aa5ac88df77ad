// A block takes an item, and a thread one of its rows.
#include "kernels/api/rules/softmax.h"
#include "kernels/nvidia/blackwell/describe.h"
#include "kernels/nvidia/common/widen.h"

namespace attnd::blackwell {
namespace {

__global__ void Describe(const __grid_constant__ cuda::Arguments arguments, TaskRules rules) {
  const uint32_t index = blockIdx.x;
  const WorkItem item = arguments.items[rules.longest_first ? index : gridDim.x - 1 - index];
  const Sequence sequence = arguments.sequences[item.sequence];
  const auto keys_of = [&](int32_t row) {
    const KeyRange keys = arguments.visibility.KeysOf(sequence, item.first_query + row);
    return KeyRange{keys.begin - item.keys.begin, keys.end - item.keys.begin};
  };

  Task* tasks = static_cast<Task*>(arguments.scratch);
  int32_t* begins = reinterpret_cast<int32_t*>(tasks + gridDim.x) + int64_t{index} * 2 * blockDim.x;
  int32_t* ends = begins + blockDim.x;
  const KeyRange own = threadIdx.x < item.queries ? keys_of(threadIdx.x) : KeyRange{};
  begins[threadIdx.x] = own.begin;
  ends[threadIdx.x] = own.end;
  if (threadIdx.x != 0) return;

  const cuda::ContiguousKeys source = cuda::ContiguousKeysOf(arguments, item.sequence);
  const int32_t kv_heads = arguments.layout.kv_heads;
  const int64_t key = (source.first_row + item.keys.begin) * kv_heads + item.kv_head;
  const int64_t query =
      int64_t{sequence.query_row + item.first_query} * arguments.q_heads + item.first_head;
  const int32_t first_masked_key = FirstMaskedKey(sequence) - item.keys.begin;
  const cuda::ItemScales scales = cuda::ScalesOf(arguments, item);
  tasks[index] = {.q = static_cast<const uint16_t*>(arguments.q) + query * arguments.key_dim,
                  .k = static_cast<const uint16_t*>(source.cache.k) + key * arguments.key_dim,
                  .v = static_cast<const uint16_t*>(source.cache.v) + key * source.value_stride,
                  .out = static_cast<uint16_t*>(arguments.out) + query * arguments.value_dim,
                  .lse = arguments.lse + query,
                  .mask = arguments.masks + sequence.mask_offset +
                          int64_t{item.first_query} * sequence.mask_keys - first_masked_key,
                  .begins = begins,
                  .ends = ends,
                  .rows = item.queries,
                  .keys = item.keys.size(),
                  .mask_stride = sequence.mask_keys,
                  .first_masked_key = first_masked_key,
                  .common_begin = keys_of(item.queries - 1).begin,
                  .common_end = rules.split_loop ? own.end : 0,
                  .key_stride = kv_heads * arguments.key_dim,
                  .value_stride = kv_heads * source.value_stride,
                  .scale = scales.score,
                  .value_scale = scales.value,
                  .sink = arguments.sinks == nullptr ? kNoScore : arguments.sinks[item.first_head]};
}

}  // namespace

cudaError_t LaunchDescribe(const cuda::Arguments& arguments, TaskRules rules, cudaStream_t stream) {
  const cudaError_t error = cuda::AllowSharedMemory<Describe>(0);
  if (error != cudaSuccess) return error;
  Describe<<<arguments.item_count, rules.tile_rows, 0, stream>>>(arguments, rules);
  return cudaGetLastError();
}

}  // namespace attnd::blackwell
