// Prefill with both products in e4m3. Q has a scale for each row, K and V one for each tile, and
// the probabilities one for each row of a tile.
//
// fp8 products keep only about 14 bits as they add, so a long sum would stop growing. Each tile's
// product therefore starts from zero, and is added to the output in f32. The tensor cores leave 8
// cycles for each of a thread's scores, which is all that an exponential takes. So probabilities
// are coded without one, and summed by the second product. Three warpgroups keep the tensor cores
// busy.
#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/prefill/block.cuh"
#include "kernels/nvidia/hopper/prefill/e4m3.cuh"
#include "kernels/nvidia/hopper/prefill/tiling.h"
#include "kernels/nvidia/hopper/prefill/warp_rows.cuh"
#include "kernels/nvidia/hopper/softmax/row_max.cuh"
#include "kernels/nvidia/hopper/wgmma.cuh"

namespace attnd::hopper {
namespace {

constexpr int kDim = Fp8Tile::kDim;

template <typename T>
struct Fp8Shape : Shape<T, kDim, kDim, cuda::Packed::kKeys, false, 3> {
  static constexpr bool kFp8 = true;
  static constexpr int kValueStageDim = kDim + 8;  // Columns of ones sum the probabilities.
  static constexpr int kStages = 2;
};

template <typename S>
class Fp8Consumer {
 public:
  __device__ __forceinline__ Fp8Consumer(Pipeline<S>& pipeline, const cuda::Arguments& arguments,
                                         const Folding& folding, int warp)
      : pipeline_(pipeline), arguments_(arguments), folding_(folding), warp_(warp) {}

  __device__ __forceinline__ void Run() {
    const Descriptor keys(pipeline_.keys, 0);
    const Descriptor values(pipeline_.values, 0);
    for (uint32_t index = 0;; ++index) {
      const auto& job = pipeline_.AwaitJob(index);
      const int32_t tiles = cuda::Uniform(job.tiles);
      if (tiles == 0) break;
      const bool has_keys = cuda::Uniform(job.item.keys.size()) > 0;
      int32_t key = job.first_key;
      Begin(index);
      const KeyRange interior = rows(index).Interior();
      const int32_t end =
          cuda::Uniform(rows(index).KeysOf(warp_ / 4 * kGroupRows + kGroupRows - 1).end);
      const Descriptor queries(pipeline_.QueryChunk(index, warp_ / 4 * kGroupRows, 0), 0);
#pragma unroll 1
      for (int32_t tile = 0; tile < tiles; ++tile, ++step_, key += S::kKeys) {
        if (key >= end) {
          Skip();
          continue;
        }
        Fragment<S::kKeys> scores;
        Issue(scores, [&](int i) { return queries.At(32 * i); }, pipeline_.key_ring, keys);
        const float4 scales = pipeline_.tile_scales[pipeline_.key_ring.StageOf(step_)];
        Await(scores, pipeline_.key_ring);
        if (WarpRows<S>::IsEdge(key, interior)) rows(index).Hide(key, scores);
        const float2 tops = ToProbabilities(scores, has_keys ? scales.x : 1);
        Fragment<S::kValueStageDim> product;
        Issue(product, [&](int i) { return &probabilities_[4 * i]; }, pipeline_.value_ring, values);
        const float2 shares = Rescale(tops);
        Await(product, pipeline_.value_ring);
        if (has_keys) Add(product, shares, scales.y);
      }
      pipeline_.query_ring.Release(index);
      rows(index).Store(output_, rows(index).Finish({State(0), State(1)}));
    }
  }

 private:
  // A row's reference lies this many octaves above the score that last moved it.
  static constexpr float kSlack = 8;
  // Above this, the rounding of a row's offset would show in its probabilities.
  static constexpr float kLargeOffset = 1024;

  __device__ __forceinline__ WarpRows<S> rows(uint32_t job) const {
    return {pipeline_, arguments_, folding_, warp_, job};
  }

  // Quantizes Q in place, into its first piece, and clears the rows. Q cannot stay in registers:
  // ptxas 13.0 then gives the probabilities the same registers.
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
        const char* chunk = pipeline_.QueryChunk(job, rows(job).InJob(row), 2 * i + lane % 4 / 2);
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
        reinterpret_cast<uint32_t*>(pipeline_.QueryChunk(job, rows(job).InJob(row), i))[lane % 4] =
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
  template <int Columns, typename Operand>
  __device__ __forceinline__ void Issue(Fragment<Columns>& product, Operand a,
                                        Ring<S::kStages>& ring, Descriptor stages) {
    const uint32_t stage = ring.StageOf(step_) * Columns * kPieceRowBytes;
    ring.AwaitFull(step_);
    BeginProducts();
    MultiplyFp8<false>(product, a(0), stages.At(stage));
#pragma unroll
    for (int i = 1; i < 4; ++i) MultiplyFp8<true>(product, a(i), stages.At(stage + 32 * i));
    CommitProducts();
  }

  template <int Columns>
  __device__ __forceinline__ void Await(Fragment<Columns>& product, Ring<S::kStages>& ring) {
    AwaitProducts<0>(product);
    if (ElectOne()) ring.Release(step_);
  }

  // For a tile that only later warpgroups' rows see.
  __device__ __forceinline__ void Skip() {
    pipeline_.key_ring.AwaitFull(step_);
    pipeline_.value_ring.AwaitFull(step_);
    if (!ElectOne()) return;
    pipeline_.key_ring.Release(step_);
    pipeline_.value_ring.Release(step_);
  }

  // Fills `probabilities_`, and returns the rows' largest scores in base 2.
  __device__ __forceinline__ float2 ToProbabilities(Fragment<S::kKeys>& scores, float key_scale) {
    constexpr float kOctave = ProbabilityCode::kPerOctave * ProbabilityCode::kUnit;
    // Never 0, which would turn a hidden score into NaN.
    const float factor[2] = {fmaxf(scale_log2_[0] * key_scale, 1e-30f),
                             fmaxf(scale_log2_[1] * key_scale, 1e-30f)};
    const RowMaxima<S::kKeys, 2> maxima(scores);
    float top[2];
    maxima.Guess(top);
    float offset[2] = {top[0] * factor[0], top[1] * factor[1]};
    // As unsigned integers, negative offsets are large too.
    const uint32_t larger = max(__float_as_uint(offset[0]), __float_as_uint(offset[1]));
    if (__any_sync(cuda::kWholeWarp, larger > __float_as_uint(kLargeOffset))) {
      maxima.Mend(top);
#pragma unroll
      for (int i = 0; i < S::kKeys / 2; ++i) {
        scores.values[i] -= top[i / 2 % 2] == kNoScore ? 0 : top[i / 2 % 2];
      }
      offset[0] = offset[1] = 0;
    }
#pragma unroll
    for (int i = 0; i < S::kKeys / 8; ++i) {
      const int row = i % 2;
      const float shift =
          fmaf(offset[row], -kOctave, ProbabilityCode::kTop * ProbabilityCode::kUnit);
      const auto code = [&](int j) {
        return fmaf(scores.at(row, i / 2 * 4 + j), factor[row] * kOctave, shift);
      };
      probabilities_[i] = ProbabilityCode::Pack(code(0), code(1), code(2), code(3));
      asm volatile("" : "+r"(probabilities_[i])::"memory");
    }
    return {top[0] * factor[0], top[1] * factor[1]};
  }

  // Moves the references above a tile's largest scores, and returns the factors that scale its
  // probabilities.
  __device__ __forceinline__ float2 Rescale(float2 tops) {
    const float top[2] = {tops.x, tops.y};
    if (__any_sync(cuda::kWholeWarp, top[0] > reference_[0] || top[1] > reference_[1])) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const bool moves = top[row] > reference_[row];
        const float decay = moves ? cuda::Exp2(reference_[row] - (top[row] + kSlack)) : 1;
        if (moves) reference_[row] = top[row] + kSlack;
        output_.Scale(row, decay);
        sum_[row] *= decay;
      }
    }
    const auto share = [&](int row) {
      const float scale = cuda::Exp2(top[row] - reference_[row]) * (1 / ProbabilityCode::kTopValue);
      return top[row] == kNoScore ? 0 : scale;
    };
    return {share(0), share(1)};
  }

  __device__ __forceinline__ void Add(Fragment<S::kValueStageDim>& product, float2 shares,
                                      float value_scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float share = row == 0 ? shares.x : shares.y;
      sum_[row] = fmaf(product.at(row, output_.kSlots), share, sum_[row]);
#pragma unroll
      for (int slot = 0; slot < output_.kSlots; ++slot) {
        float& total = output_.at(row, slot);
        total = fmaf(product.at(row, slot), share * value_scale, total);
      }
    }
  }

  __device__ __forceinline__ float2 State(int row) const {
    return {reference_[row] * cuda::kLn2, sum_[row]};
  }

  Pipeline<S>& pipeline_;
  const cuda::Arguments& arguments_;
  const Folding& folding_;
  const int warp_;

  uint32_t step_ = 0;  // Counts tiles over all jobs.
  float scale_log2_[2];
  float reference_[2];  // In base 2.
  float sum_[2];
  uint32_t probabilities_[16];
  Fragment<kDim> output_;
};

Tiling TilingFor(const Problem& problem) {
  return PrefillTiling(problem, Fp8Shape<__half>::kRows, Fp8Shape<__half>::kKeys);
}

template <typename T>
cudaError_t LaunchType(const Problem& problem, const cuda::Arguments& arguments, uint32_t blocks,
                       cudaStream_t stream) {
  TensorMaps maps{};
  return LaunchPrefill<Fp8Shape<T>, Fp8Consumer<Fp8Shape<T>>>(problem, TilingFor(problem),
                                                              arguments, maps, blocks, stream);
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
  return {.name = "hopper-fp8",
          .precision = Precision::kFp8,
          .slice_steps = 400,
          .runs_on = IsHopper,
          .takes = {.token_scales = true},
          .supports = Supports,
          .tiling = TilingFor,
          .packed_bytes = [](const Problem& problem) -> int64_t {
            return sizeof(Fp8Tile) * problem.kv_heads;
          },
          .pack = LaunchPackFp8,
          .launch = Launch};
}

}  // namespace attnd::hopper
