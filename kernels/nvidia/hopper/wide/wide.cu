// Attention with up to 512 columns of V, which is too many for one warpgroup's registers. A block
// takes 64 rows: one warpgroup loads, one computes the scores and passes the probabilities on
// through shared memory, and two each hold half of the output. Heads are folded into the rows and
// split-K is supported, so this is also the kernel for MLA decode, and for sparse MLA.
#include <algorithm>

#include <cooperative_groups.h>

#include "kernels/nvidia/common/ptx/overlap.cuh"
#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/wide/jobs.cuh"
#include "kernels/nvidia/hopper/wide/producer.cuh"
#include "kernels/nvidia/hopper/wide/scores.cuh"
#include "kernels/nvidia/hopper/wide/values.cuh"

namespace attnd::hopper {
namespace wide {
namespace {

template <typename S>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(S::kBlocks, 1,
                     1) void WideAttention(const __grid_constant__ cuda::Arguments arguments,
                                           const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& block = *reinterpret_cast<Block<S>*>(memory);
  cuda::PrefetchTables(arguments);
  if (threadIdx.x == 0) {
    FetchFirst<S>(block.jobs[0], arguments);
    // Even a block that needs no ticket must see a cancellation. The pass before it may then have
    // ended without waiting for the index lists, which would leave them unresolved here.
    block.cancelled = cuda::IsCancelled(arguments);
  } else if (threadIdx.x == 32) {
    if (S::kPaired || maps.boxed) PrefetchMap(maps.tiles[0]);
    block.Init();
  }
  // The blocks of a pair must agree on a cancellation, and each must outlive the other's signals.
  const auto cluster = cooperative_groups::this_cluster();
  S::kPaired ? cluster.sync() : __syncthreads();
  const auto leave = [&] {
    __syncwarp();
    if (S::kPaired) cluster.sync();
  };
  const bool* cancelled =
      S::kPaired ? cluster.map_shared_rank(&block.cancelled, 0) : &block.cancelled;
  if (cuda::Uniform(*cancelled)) return leave();
  cuda::AwaitPrevious();
  cuda::LetNextStart();

  const int warp = cuda::Uniform(threadIdx.x / 32);
  if (warp < kLoadWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    ForEachJob<true>(block, arguments, warp, [&](const Rows<S>& own) {
      if (S::kPersistent && own.index > 0) LoadQueries(own);
      if constexpr (S::kPaired) {
        ProduceForPair(own, maps);
      } else if constexpr (S::kQuantized) {
        StoredLoader<S>(own).Run();
      } else {
        Produce(own, maps);
      }
    });
    cuda::CommitCopies();
    cuda::AwaitOwnCopies<0>();
    leave();
  } else if (warp < kLoadWarps + kScoreWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    ForEachJob<false>(block, arguments, warp, [](const Rows<S>& own) { Scores<S>(own).Run(); });
    leave();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    ForEachJob<false>(block, arguments, warp, [&](const Rows<S>& own) {
      Values<S>(own, warp / 4 % 2 * (kValueDim / 2)).Run();
    });
    leave();
  }
}

// Every piece of a box must hold some of the vector.
bool FillsPieces(int32_t dim) { return dim > kValueDim - kSwizzleElements; }

bool IsPaired(const Problem& problem) {
  return !problem.paged() && !problem.lists && !problem.v_in_k && problem.key_dim <= kValueDim &&
         FillsPieces(problem.key_dim) && FillsPieces(problem.value_dim);
}

template <typename S>
cudaError_t LaunchShape(const Problem& problem, const cuda::Arguments& arguments, uint32_t blocks,
                        cudaStream_t stream) {
  static_assert(sizeof(Block<S>) <= kMostSharedBytes, "more shared memory than a block may have");
  TensorMaps maps{};
  maps.boxed =
      !S::kQuantized && FillsPieces(problem.key_dim) && FillsPieces(problem.value_stride());
  const auto encode = [&](CUtensorMap& map, const void* tensor, int dim) {
    if (S::kPaired) {
      return EncodeRowMap(map, tensor, problem.key_rows(), problem.kv_heads, dim, dim, kKeys);
    }
    return maps.boxed ? EncodePageMap(map, tensor, dim, dim) : cudaSuccess;
  };
  const CacheLayer& cache = arguments.caches[0];
  for (const cudaError_t error : {encode(maps.tiles[0], cache.k, problem.key_dim),
                                  encode(maps.tiles[1], cache.v, problem.value_stride()),
                                  cuda::AllowSharedMemory<WideAttention<S>>(sizeof(Block<S>))}) {
    if (error != cudaSuccess) return error;
  }
  return cuda::LaunchEarly<WideAttention<S>>(
      S::kPersistent ? blocks : S::kBlocks * arguments.item_count, kThreads, sizeof(Block<S>),
      stream, arguments, maps);
}

template <DType Stored>
auto LauncherFor(const Problem& problem) {
  if constexpr (!IsQuantized(Stored)) {
    return IsPaired(problem) ? LaunchShape<Shape<Stored, true>> : LaunchShape<Shape<Stored>>;
  } else {
    if (problem.scaling == Scaling::kFixed) return LaunchShape<Shape<Stored>>;
    return problem.dtype == DType::kF16
               ? LaunchShape<ScaledShape<Stored, Scaling::kByToken, __half>>
               : LaunchShape<ScaledShape<Stored, Scaling::kByToken, __nv_bfloat16>>;
  }
}

cudaError_t Launch(const Problem& problem, const cuda::Arguments& arguments, uint32_t blocks,
                   cudaStream_t stream) {
  auto launch = problem.dtype == DType::kF16 ? LauncherFor<DType::kF16>(problem)
                                             : LauncherFor<DType::kBF16>(problem);
  if (problem.quantized == DType::kFp8) launch = LauncherFor<DType::kFp8>(problem);
  if (problem.quantized == DType::kInt8) launch = LauncherFor<DType::kInt8>(problem);
  if (problem.scaling == Scaling::kMlaRecord) {
    launch = LaunchShape<ScaledShape<DType::kFp8, Scaling::kMlaRecord, __nv_bfloat16>>;
  }
  return launch(problem, arguments, blocks, stream);
}

// Vectors are counted in 32 bits. With 64 bytes or more in each, that is 256 GiB.
bool Supports(const Problem& problem) {
  const auto fits = [&](int32_t dim) {
    const int64_t bytes = dim * SizeOf(problem.kv_dtype());
    return bytes >= 64 && bytes % 16 == 0;
  };
  if (problem.lists && !problem.alibi_slopes.empty()) return false;
  if (problem.scaling == Scaling::kMlaRecord && problem.dtype != DType::kBF16) return false;
  return HasAlignedHeads(problem) && fits(problem.key_dim) && fits(problem.value_stride()) &&
         problem.value_dim <= kValueDim;
}

// Batch-invariant splits are longer, since a full batch has them too and their partials are large.
Tiling TilingFor(const Problem& problem) {
  constexpr int32_t kStepKeys = kStepTiles * kKeys;
  const int32_t rows = IsPaired(problem) ? 2 * kRows : kRows;
  return {.rows = rows,
          .keys = kStepKeys,
          .row_step = rows,
          .fold_heads = true,
          .split_keys = problem.batch_invariant ? 2 * kStepKeys : kStepKeys};
}

}  // namespace
}  // namespace wide

cuda::KernelSpec WideKernel() {
  return {.name = "hopper-wide",
          .slice_steps = 200,
          .runs_on = IsHopper,
          .takes = {.lists = true, .token_scales = true, .mla_records = true},
          .supports = wide::Supports,
          .tiling = wide::TilingFor,
          .launch = wide::Launch};
}

}  // namespace attnd::hopper
