// Attention with up to 512 columns of V, which is too many for one warpgroup's registers. A block
// takes 64 rows: one warpgroup loads, one computes the scores and passes the probabilities on
// through shared memory, and two each hold half of the output. Heads are folded into the rows and
// split-K is supported, so this is also the kernel for MLA decode with many heads.
#include <algorithm>

#include <cooperative_groups.h>

#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/common/ptx/overlap.cuh"
#include "kernels/nvidia/common/tickets.cuh"
#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/wgmma.cuh"
#include "kernels/nvidia/hopper/wide_block.cuh"

namespace attnd::hopper {
namespace wide {
namespace {

constexpr int kThreads = 32 * (4 + kScoreWarps + kValueWarps);

// A warp's 16 rows. `warp` counts within its warpgroup.
template <typename S>
struct Rows {
  __device__ int InBlock(int row) const { return warp * 16 + cuda::RowOf(row); }
  __device__ int First() const { return blockIdx.x % S::kBlocks * kRows + warp * 16; }
  __device__ int InItem(int row) const { return First() + cuda::RowOf(row); }

  Block<S>& block;
  const cuda::Arguments& arguments;
  const Sequence& sequence;
  const WorkItem& item;
  const int warp;
};

template <typename S>
__device__ __forceinline__ void Score(const Rows<S>& own) {
  using T = typename S::T;
  const auto& [block, arguments, sequence, item, warp] = own;
  const int lane = cuda::LaneIndex();
  const uint32_t bytes = 2 * arguments.key_dim;
  Gatherer<kRows, S::kKeyDim> queries(block.queries, block.queries_loaded);
  queries.template Copy<16>(warp * 16, {arguments.q, bytes, bytes},
                            cuda::QueryVectorOf(arguments, sequence, item, own.First() + lane),
                            {0, item.rows() - own.First()});
  cuda::Row rows[2] = {cuda::Row(arguments, sequence, item, own.InItem(0)),
                       cuda::Row(arguments, sequence, item, own.InItem(1))};
  queries.Publish();
  block.queries_loaded.Wait(0);

  const Schedule schedule(arguments, item);
#pragma unroll 1
  for (int32_t tile = 0; tile < schedule.tiles; ++tile) {
    const int buffer = schedule.KeyBuffer(tile);
    Fragment<kKeys> scores;
    block.buffer_rings[buffer].AwaitFull(schedule.UseOf(tile));
    BeginProducts();
    MultiplyScores<T, S::kKeyDim, kRows>(scores, Descriptor(block.queries, 0),
                                         Descriptor(block.buffers[buffer], 0));
    CommitProducts();
    AwaitProducts<0>(scores);
    if (!schedule.v_in_k) block.Release(buffer);

    float decay[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scores.Scale(row, arguments.scale);
      rows[row].Modify(arguments, sequence, scores, row, item.keys.begin + tile * kKeys);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) decay[row] = rows[row].Absorb(scores, row);

    Barrier& ready = block.weight_ring.AwaitEmpty(tile);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const float* p = &scores.values[key / 2];
      StoreMatrices(SharedAddress(block.probabilities) +
                        SwizzledOffset(warp * 16 + lane % 16, key / 8 + lane / 16),
                    cuda::Pack<T>(p[0], p[1]), cuda::Pack<T>(p[2], p[3]), cuda::Pack<T>(p[4], p[5]),
                    cuda::Pack<T>(p[6], p[7]));
    }
    if (lane % 4 < 2) block.decays[own.InBlock(lane % 4)] = lane % 4 == 0 ? decay[0] : decay[1];
    FenceForCopies();
    ready.Arrive();
  }

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float2 state = {rows[row].max, cuda::QuadSum(rows[row].sum)};
    const int index = own.InItem(row);
    if (lane % 4 != 0 || index >= item.rows()) continue;
    if (item.splits > 1) {
      arguments.partials.states[cuda::PartialRowOf(arguments, item, item.split, index)] = state;
    } else {
      const RowResult result = rows[row].Finish(arguments, item, state);
      arguments.lse[cuda::QueryVectorOf(arguments, sequence, item, index)] = result.lse;
      block.factors[own.InBlock(row)] = result.factor;
    }
  }
  block.finished.Arrive();
}

// A warpgroup's half of the output. With 512 threads, no one instruction may have that many
// registers, so it is in two quarters.
template <typename S>
class Values {
 public:
  __device__ __forceinline__ Values(const Rows<S>& own, int first_column)
      : own_(own), first_column_(first_column) {}

  __device__ __forceinline__ void Run() {
    Block<S>& block = own_.block;
    const Schedule schedule(own_.arguments, own_.item);
    volatile float total[2 * kSums];
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) sum(i) = 0;
#pragma unroll 1
    for (int32_t tile = 0; tile < schedule.tiles; ++tile) {
      block.weight_ring.AwaitFull(tile);
      Rescale();
      const int buffer = schedule.ValueBuffer(tile);
      block.buffer_rings[buffer].AwaitFull(schedule.UseOf(tile));
      Add(block.buffers[buffer]);
      block.Release(buffer);
      block.weight_ring.Release(tile);
      const bool last = tile == schedule.tiles - 1;
      if (tile >= kTilesPerSum && (tile % kTilesPerSum == 0 || last)) {
        Carry(total, tile == kTilesPerSum, last);
      }
    }
    block.finished.Wait(0);
#pragma unroll
    for (int i = 0; i < 4; ++i) Store(i / 2, i % 2);
  }

 private:
  static constexpr int kColumns = kValueDim / 4;
  static constexpr int kSums = kColumns / 2;
  // Tensor cores truncate as they add, so every 64K keys the output moves to a total.
  static constexpr int32_t kTilesPerSum = 1024;

  // Sum i belongs to the thread's row i / 2 % 2.
  __device__ __forceinline__ float& sum(int i) { return quarters_[i / kSums].values[i % kSums]; }

  __device__ __forceinline__ void Rescale() {
    const float decay[2] = {own_.block.decays[own_.InBlock(0)], own_.block.decays[own_.InBlock(1)]};
    if (!__any_sync(cuda::kWholeWarp, decay[0] != 1 || decay[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) sum(i) *= decay[i / 2 % 2];
    total_decay_[0] *= decay[0];
    total_decay_[1] *= decay[1];
  }

  __device__ __forceinline__ void Add(const char* tile) {
    const Descriptor probabilities(own_.block.probabilities, 0);
    const Descriptor values(tile + first_column_ * kKeys * 2, kKeys * kPieceRowBytes);
    Pin(quarters_[0]);
    Pin(quarters_[1]);
    BeginProducts();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Multiply<typename S::T, kByRow>(quarters_[i], probabilities.At(2 * key),
                                        values.At(i * kColumns * kKeys * 2 + key * kPieceRowBytes));
      }
    }
    CommitProducts();
    AwaitProducts<0>(quarters_[0]);
    Pin(quarters_[1]);
  }

  // The last Carry leaves the whole total in the output.
  __device__ __forceinline__ void Carry(volatile float* total, bool first, bool last) {
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) {
      const float whole = first ? sum(i) : fmaf(total[i], total_decay_[i / 2 % 2], sum(i));
      total[i] = whole;
      sum(i) = last ? whole : 0;
    }
    total_decay_[0] = total_decay_[1] = 1;
  }

  __device__ __forceinline__ void Store(int row, int quarter) {
    const auto& [block, arguments, sequence, item, warp] = own_;
    Fragment<kColumns>& output = quarters_[quarter];
    const int index = own_.InItem(row);
    const int first = first_column_ + quarter * kColumns;
    const int columns = index < item.rows() ? arguments.value_dim - first : 0;
    if (item.splits == 1) {
      auto* out = static_cast<typename S::T*>(arguments.out) +
                  cuda::QueryVectorOf(arguments, sequence, item, index) * arguments.value_dim;
      return cuda::StoreRow(out + first, columns, output, row, block.factors[own_.InBlock(row)]);
    }
    cuda::StorePartial(arguments, item, index, first, columns, output, row);
  }

  const Rows<S>& own_;
  const int first_column_;
  float total_decay_[2] = {1, 1};
  Fragment<kColumns> quarters_[2];
};

template <typename S>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(S::kBlocks, 1,
                     1) void WideAttention(const __grid_constant__ cuda::Arguments arguments,
                                           const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& block = *reinterpret_cast<Block<S>*>(memory);
  if (threadIdx.x == 0) {
    block.item = arguments.items[blockIdx.x / S::kBlocks];
    block.cancelled = cuda::IsCancelled(arguments);
    block.sequence = arguments.sequences[block.item.sequence];
    block.Init(arguments.v_in_k);
  }
  // The blocks of a pair must agree on a cancellation, and each must outlive the other's signals.
  const auto cluster = cooperative_groups::this_cluster();
  S::kPaired ? cluster.sync() : __syncthreads();
  const bool cancelled =
      S::kPaired ? *cluster.map_shared_rank(&block.cancelled, 0) : block.cancelled;
  const auto leave = [&] {
    __syncwarp();
    if (S::kPaired) cluster.sync();
  };
  if (cuda::Uniform(cancelled)) return leave();

  cuda::LetNextStart();
  const int warp = cuda::Uniform(threadIdx.x / 32);
  const Rows<S> own{block, arguments, block.sequence, block.item, warp % 4};
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    Produce(block, arguments, maps, block.sequence, block.item, warp);
    leave();
  } else if (warp < 4 + kScoreWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 136;");
    Score(own);
    leave();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 168;");
    Values<S>(own, warp / 4 % 2 * (kValueDim / 2)).Run();
    leave();
  }
}

template <typename S>
cudaError_t LaunchShape(const Problem& problem, const cuda::Arguments& arguments, uint32_t items,
                        cudaStream_t stream) {
  static_assert(sizeof(Block<S>) <= kMostSharedBytes, "more shared memory than a block may have");
  TensorMaps maps{};
  // Every piece of a box must hold some of the vector.
  maps.boxed_latents =
      problem.v_in_k && problem.key_dim > S::kKeyDim - kSwizzleElements && HasBoxedLatents(problem);
  if (maps.boxed_latents) {
    const cudaError_t error =
        EncodePageMap(maps.latents, arguments.caches[0].k, problem.key_dim, problem.key_dim);
    if (error != cudaSuccess) return error;
  }
  const auto encode = [&](CUtensorMap& map, const void* tensor, int dim) {
    if (!S::kPaired) return cudaSuccess;
    return EncodeRowMap(map, tensor, problem.key_rows(), problem.kv_heads, dim, dim, kKeys);
  };
  for (const cudaError_t error : {encode(maps.tiles[0], arguments.caches[0].k, problem.key_dim),
                                  encode(maps.tiles[1], arguments.caches[0].v, problem.value_dim),
                                  cuda::AllowSharedMemory<WideAttention<S>>(sizeof(Block<S>))}) {
    if (error != cudaSuccess) return error;
  }
  WideAttention<S><<<items * S::kBlocks, kThreads, sizeof(Block<S>), stream>>>(arguments, maps);
  return cudaGetLastError();
}

bool IsPaired(const Problem& problem) {
  const auto fills = [](int32_t dim) { return RoundUp(dim, kSwizzleElements) == kValueDim; };
  return !problem.paged() && !problem.v_in_k && fills(problem.key_dim) && fills(problem.value_dim);
}

cudaError_t Launch(const Problem& problem, const cuda::Arguments& arguments, uint32_t items,
                   cudaStream_t stream) {
  const auto with_type = [&]<typename T>(T) {
    return IsPaired(problem) ? LaunchShape<Shape<T, true>> : LaunchShape<Shape<T, false>>;
  };
  const auto launch =
      problem.dtype == DType::kF16 ? with_type(__half()) : with_type(__nv_bfloat16());
  return launch(problem, arguments, items, stream);
}

// Vectors are counted in 32 bits. With 64 bytes or more in each, that is 256 GiB.
bool Supports(const Problem& problem) {
  return HasAlignedHeads(problem) && !problem.quantized &&
         std::min(problem.key_dim, problem.value_dim) >= 32 && problem.value_dim <= kValueDim;
}

Tiling TilingFor(const Problem& problem) {
  const int32_t rows = IsPaired(problem) ? 2 * kRows : kRows;
  return {.rows = rows, .keys = kKeys, .row_step = rows, .fold_heads = true, .split_keys = 256};
}

}  // namespace
}  // namespace wide

cuda::KernelSpec WideKernel() {
  return {.name = "hopper-wide",
          .runs_on = IsHopper,
          .supports = wide::Supports,
          .tiling = wide::TilingFor,
          .launch = wide::Launch};
}

}  // namespace attnd::hopper
