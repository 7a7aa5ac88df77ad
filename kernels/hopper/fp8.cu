// Prefill with both products in e4m3. Q has a scale for each row, K and V one for each tile, and
// the weights one for each row of a tile.
//
// fp8 products keep only about 14 bits as they add, so a long sum would stop growing. Each tile's
// product therefore starts from zero, in the registers that held its scores, and is added to the
// output in f32. The exponentials take as long as the products, and three warpgroups take turns
// so that one's run under another's.
#include "kernels/hopper/block.cuh"
#include "kernels/hopper/e4m3.cuh"
#include "kernels/hopper/kernels.h"
#include "kernels/hopper/warp_rows.cuh"
#include "kernels/hopper/wgmma.cuh"

namespace attnd::hopper {
namespace {

constexpr int kDim = Fp8Tile::kDim;

template <typename T>
struct Fp8Shape : Shape<T, kDim, kDim, false> {
  static constexpr bool kFp8 = true;
  static constexpr int kConsumers = 3;
  static constexpr int kRows = kConsumers * kGroupRows;
};

template <typename S>
class Fp8Consumer {
 public:
  __device__ __forceinline__ Fp8Consumer(Pipeline<S>& pipeline, const cuda::Arguments& arguments,
                                         const CUtensorMap& out, int warp)
      : pipeline_(pipeline), arguments_(arguments), out_(out), warp_(warp), turns_(warp / 4) {}

  __device__ __forceinline__ void Run() {
    for (uint32_t index = 0;; ++index) {
      const auto& job = pipeline_.AwaitJob(index);
      const int32_t tiles = cuda::Uniform(job.tiles);
      if (tiles == 0) break;
      const bool has_keys = cuda::Uniform(job.item.keys.size()) > 0;
      int32_t key = job.first_key;
      const KeyRange interior = rows().Interior(index);
      Begin(index);
      const Descriptor queries(pipeline_.QueryChunk(index, warp_ / 4 * kGroupRows, 0), 0);
#pragma unroll 1
      for (int32_t tile = 0; tile < tiles; ++tile, ++step_, key += S::kKeys) {
        turns_.Take();
        Issue([&](int i) { return queries.At(32 * i); }, pipeline_.key_ring, pipeline_.keys);
        const float4 scales = pipeline_.tile_scales[pipeline_.key_ring.StageOf(step_)];
        Await(pipeline_.key_ring);
        rows().Hide(index, key, interior, product_);
        const Merge merge = Weigh(has_keys ? float2{scales.x, scales.y} : float2{1, 1});
        Issue([&](int i) { return &weights_[4 * i]; }, pipeline_.value_ring, pipeline_.values);
        Rescale(merge);
        Await(pipeline_.value_ring);
        if (has_keys) Add(merge);
      }
      const float2 states[2] = {State(0), State(1)};
      rows().Store(index, out_, output_, rows().Finish(index, states));
    }
    turns_.End();
    if (cuda::LaneIndex() == 0) AwaitStores();
  }

 private:
  // A tile's largest weight is 2^kTop, near the top of e4m3's range.
  static constexpr float kTop = 8;
  // Above this, the rounding of a row's offset would show in its weights.
  static constexpr float kLargeOffset = 1024;

  // output = output * decay + the tile's product * share.
  struct Merge {
    float decay[2];
    float share[2];
  };

  __device__ __forceinline__ WarpRows<S> rows() const { return {pipeline_, arguments_, warp_}; }

  // Quantizes Q in place, into its first piece, and clears the rows. It cannot stay in registers:
  // ptxas 13.0 then gives the weights the same ones.
  __device__ __forceinline__ void Begin(uint32_t job) {
    constexpr bool kHalf = std::is_same_v<typename S::T, __half>;
    pipeline_.query_ring.AwaitFull(job);
    const int lane = cuda::LaneIndex();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float4 fours[kDim / 16];
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        const char* chunk = pipeline_.QueryChunk(job, RowInJob(warp_, row), 2 * i + lane % 4 / 2);
        const uint2 pairs = reinterpret_cast<const uint2*>(chunk)[lane % 2];
        const float2 low = Unpack(kHalf, pairs.x);
        const float2 high = Unpack(kHalf, pairs.y);
        fours[i] = {low.x, low.y, high.x, high.y};
        largest = fmaxf(
            largest, fmaxf(fmaxf(fabsf(low.x), fabsf(low.y)), fmaxf(fabsf(high.x), fabsf(high.y))));
      }
      const float scale = E4m3ScaleFor(cuda::QuadMax(largest));
      const float inverse = 1 / scale;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        reinterpret_cast<uint32_t*>(pipeline_.QueryChunk(job, RowInJob(warp_, row), i))[lane % 4] =
            PackE4m3(fours[i].x * inverse, fours[i].y * inverse, fours[i].z * inverse,
                     fours[i].w * inverse);
      }
      scale_log2_[row] = scale * arguments_.scale * cuda::kLog2E;
      reference_[row] = kNoScore;
      sum_[row] = 0;
    }
    FenceForCopies();
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) output_.values[i] = 0;
  }

  // product = a times this step's stage. a(i) is its i-th 32 columns.
  template <typename Operand, typename Stages>
  __device__ __forceinline__ void Issue(Operand a, Ring<S::kStages>& ring, Stages& stages) {
    const Descriptor b(stages[ring.StageOf(step_)], 0);
    ring.AwaitFull(step_);
    BeginProducts();
    MultiplyFp8<false>(product_, a(0), b.At(0));
#pragma unroll
    for (int i = 1; i < 4; ++i) MultiplyFp8<true>(product_, a(i), b.At(32 * i));
    CommitProducts();
  }

  __device__ __forceinline__ void Await(Ring<S::kStages>& ring) {
    AwaitProducts<0>(product_);
    __syncwarp();
    if (cuda::LaneIndex() == 0) ring.Release(step_);
  }

  // Turns the scores in `product_` into `weights_`. References are in base 2.
  __device__ __forceinline__ Merge Weigh(float2 scales) {
    float factor[2];
    float top[2];
    float offset[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Never 0, which would turn a hidden score into NaN.
      factor[row] = fmaxf(scale_log2_[row] * scales.x, 1e-37f);
      top[row] = product_.RowMax(row);
      offset[row] = top[row] == kNoScore ? 0 : top[row] * factor[row];
    }
    turns_.Pass();
    Merge merge;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float tile_top = top[row] * factor[row];
      const float reference = tile_top > reference_[row] + kTop ? tile_top : reference_[row];
      merge.decay[row] = reference == reference_[row] ? 1 : cuda::Exp2(reference_[row] - reference);
      merge.share[row] = top[row] == kNoScore ? 0 : cuda::Exp2(tile_top - reference - 2 * kTop);
      reference_[row] = reference;
    }
    if (__any_sync(cuda::kWholeWarp, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargeOffset)) {
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i)
        product_.values[i] -= top[i / 2 % 2] == kNoScore ? 0 : top[i / 2 % 2];
      offset[0] = offset[1] = 0;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < S::kKeys / 16; ++i) {
        float four[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          four[j] = cuda::Exp2(fmaf(product_.at(row, 4 * i + j), factor[row], kTop - offset[row]));
        }
        sum += (four[0] + four[1]) + (four[2] + four[3]);
        weights_[2 * i + row] = PackE4m3(four[0], four[1], four[2], four[3]);
        asm volatile("" : "+r"(weights_[2 * i + row])::"memory");
      }
      sum_[row] = fmaf(sum_[row], merge.decay[row], sum * merge.share[row]);
      merge.share[row] *= scales.y;
    }
    return merge;
  }

  __device__ __forceinline__ void Rescale(const Merge& merge) {
    if (!__any_sync(cuda::kWholeWarp, merge.decay[0] != 1 || merge.decay[1] != 1)) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) output_.Scale(row, merge.decay[row]);
  }

  __device__ __forceinline__ void Add(const Merge& merge) {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) {
      output_.values[i] = fmaf(product_.values[i], merge.share[i / 2 % 2], output_.values[i]);
    }
  }

  // The weights in the output were taken against 2^kTop times the reference, so none is above 1.
  __device__ __forceinline__ float2 State(int row) const {
    return {(reference_[row] + kTop) * cuda::kLn2, cuda::QuadSum(sum_[row])};
  }

  Pipeline<S>& pipeline_;
  const cuda::Arguments& arguments_;
  const CUtensorMap& out_;
  const int warp_;
  const Turns<S::kConsumers> turns_;

  uint32_t step_ = 0;  // Counts tiles over all jobs.
  float scale_log2_[2];
  float reference_[2];
  float sum_[2];  // Of this thread's slots.
  uint32_t weights_[16];
  Fragment<kDim> product_;
  Fragment<kDim> output_;
};

template <typename T>
cudaError_t LaunchType(const Problem& problem, const cuda::Arguments& arguments, uint32_t blocks,
                       cudaStream_t stream) {
  const cudaError_t error = LaunchPackFp8(arguments, stream);
  if (error != cudaSuccess) return error;
  TensorMaps maps{};
  return LaunchPrefill<Fp8Shape<T>, Fp8Consumer<Fp8Shape<T>>>(problem, arguments, maps, blocks,
                                                              stream);
}

cudaError_t Launch(const Problem& problem, const cuda::Arguments& arguments, uint32_t blocks,
                   cudaStream_t stream) {
  const auto launch = problem.dtype == DType::kF16 ? LaunchType<__half> : LaunchType<__nv_bfloat16>;
  return launch(problem, arguments, blocks, stream);
}

bool Supports(const Problem& problem) {
  const auto fits = [](int32_t dim) { return RoundUp(dim, kSwizzleElements) == kDim; };
  return HasAlignedHeads(problem) && HasPlainScores(problem) && fits(problem.key_dim) &&
         fits(problem.value_dim);
}

}  // namespace

cuda::KernelSpec Fp8Kernel() {
  using S = Fp8Shape<__half>;
  return {.name = "hopper-fp8",
          .precision = Precision::kFp8,
          .slice_steps = 400,
          .runs_on = IsHopper,
          .supports = Supports,
          .tiling =
              [](const Problem&) {
                return Tiling{.rows = S::kRows, .keys = S::kKeys, .row_step = S::kRows};
              },
          .packed_bytes = [](const Problem& problem) -> int64_t {
            return sizeof(Fp8Tile) * problem.kv_heads;
          },
          .launch = Launch};
}

}  // namespace attnd::hopper
