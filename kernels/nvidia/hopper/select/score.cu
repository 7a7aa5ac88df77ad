// Scores index keys on the tensor cores. Each of four warpgroups holds 64 keys in registers, and
// multiplies them by one panel of the item's queries after another.
#include <type_traits>

#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/select/forms.cuh"
#include "kernels/nvidia/hopper/wgmma.cuh"

namespace attnd::hopper {
namespace select {
namespace {

using gpu::ScoreArguments;
using gpu::ScoreItem;

struct Block {
  Queries queries;
  alignas(128) RingMemory rings[kThreads / 32];
  ScoreItem item;
};

template <DType Stored>
__device__ __forceinline__ void MultiplyPanel(Products& products, const Keys& keys,
                                              Descriptor panel) {
  using T = std::conditional_t<Stored == DType::kBF16, __nv_bfloat16, __half>;
  BeginProducts();
  Multiply<T, kByColumn, false>(products, keys.steps[0], panel.At(0));
#pragma unroll
  for (int step = 1; step < kDimSteps; ++step) {
    const int offset = step / 4 * kPanelColumns * kPieceRowBytes + step % 4 * cuda::kStepBytes;
    Multiply<T, kByColumn>(products, keys.steps[step], panel.At(offset));
  }
  CommitProducts();
  AwaitProducts<0>(products);
}

template <DType Stored, typename Form>
__device__ __forceinline__ void ScoreOneItem(const gpu::Arguments& arguments,
                                             const ScoreArguments& own, Block& block) {
  const ScoreItem& item = block.item;
  const int warp = cuda::Uniform(threadIdx.x / 32);
  const int into_group = warp % 4 * kWarpRows;
  const int32_t start = InUniformRegister(item.first_key) + warp * kWarpRows;
  const int32_t end = InUniformRegister(item.keys.end) + into_group;  // A warpgroup ends together.
  KeyRing<Stored> ring(arguments, item, start, block.rings[warp]);
  const int heads = Form::ColumnsPerQuery(arguments);
  block.queries.Stage<KeyRing<Stored>::kWidens>(arguments, own.weights, item, heads);
  __syncthreads();

  const int panels = CeilDiv(InUniformRegister(item.queries) * heads, kPanelColumns);
  const Descriptor first_panel(block.queries.panels, sizeof(block.queries.panels[0][0]));
  for (int32_t first_key = start; first_key < end; first_key += gpu::kScoreStep) {
    const Keys keys = ring.Next();
    const Step step{arguments, own, item, block.queries, first_key, keys.scale};
    Form form(step);
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      Products products;
      MultiplyPanel<Stored>(products, keys,
                            first_panel.After(panel * sizeof(block.queries.panels[0])));
      form.Finish(products, panel, panel == panels - 1);
    }
  }
}

template <DType Stored, typename Form>
__global__ __launch_bounds__(kThreads,
                             1) void ScoreKeys(const __grid_constant__ gpu::Arguments arguments,
                                               const __grid_constant__ ScoreArguments own) {
  extern __shared__ __align__(1024) char memory[];
  auto& block = *reinterpret_cast<Block*>(memory);
  cuda::LetNextStart();
  int32_t index = blockIdx.x;
  do {
    if (threadIdx.x == 0) block.item = own.items[index];
    cuda::AwaitPrevious();
    __syncthreads();
    ScoreOneItem<Stored, Form>(arguments, own, block);
    index = InUniformRegister(block.item.next);
    __syncthreads();
  } while (index != 0);
}

template <DType Stored, typename Form>
cudaError_t LaunchForm(const gpu::Arguments& arguments, const ScoreArguments& own, uint32_t blocks,
                       cudaStream_t stream) {
  constexpr auto kKernel = ScoreKeys<Stored, Form>;
  const cudaError_t error = cuda::AllowSharedMemory<kKernel>(sizeof(Block));
  if (error != cudaSuccess) return error;
  return cuda::LaunchEarly<kKernel>(blocks, kThreads, sizeof(Block), stream, arguments, own);
}

template <DType Stored>
cudaError_t LaunchType(const gpu::Arguments& arguments, const ScoreArguments& own, uint32_t blocks,
                       cudaStream_t stream) {
  if (own.block > 0) return LaunchForm<Stored, BlockForm>(arguments, own, blocks, stream);
  if (arguments.q_heads > 32)
    return LaunchForm<Stored, KeyForm<64>>(arguments, own, blocks, stream);
  return LaunchForm<Stored, KeyForm<32>>(arguments, own, blocks, stream);
}

cudaError_t Launch(const gpu::Arguments& arguments, const ScoreArguments& own, uint32_t blocks,
                   cudaStream_t stream) {
  const DType type = arguments.kv_dtype;
  if (type == DType::kFp8) return LaunchType<DType::kFp8>(arguments, own, blocks, stream);
  if (type == DType::kInt8) return LaunchType<DType::kInt8>(arguments, own, blocks, stream);
  if (type == DType::kF16) return LaunchType<DType::kF16>(arguments, own, blocks, stream);
  return LaunchType<DType::kBF16>(arguments, own, blocks, stream);
}

// From 64 elements on, no cache that fits the GPU has 2^32 keys.
bool Supports(const Problem& problem, const Selector& selector) {
  return problem.dtype != DType::kF32 && problem.key_dim % 16 == 0 && problem.key_dim >= 64 &&
         problem.key_dim <= kDim && problem.q_heads <= kPanelColumns && HasPlainScale(problem) &&
         selector.block % kWarpRows == 0;
}

// The rates are about those of one multiprocessor of an H100.
gpu::ScoreTiling TilingOf(const Problem& problem, const Selector& selector) {
  constexpr Seconds kByte(1 / 22e9);
  constexpr Seconds kMultiplyAdd(1 / 2.4e12);
  const int heads = selector.block > 0 ? problem.q_heads : RoundUp(problem.q_heads, 32);
  return {.queries = kColumns / heads,
          .blocks_per_multiprocessor = 1,
          .start = Seconds(3e-6),
          .least_step = gpu::kScoreStep * problem.key_bytes() * kByte,
          .query_step = gpu::kScoreStep * heads * kDim * kMultiplyAdd};
}

}  // namespace
}  // namespace select

gpu::ScoreSpec ScoreKernel() {
  return {.runs_on = IsHopper,
          .supports = select::Supports,
          .tiling = select::TilingOf,
          .launch = select::Launch};
}

}  // namespace attnd::hopper
