// The projection for every type, size and GPU, on mma.sync. A block takes one tile, and passes
// slabs of x and of the weight through a ring in shared memory.
#include "kernels/nvidia/ampere/project.h"
#include "kernels/nvidia/common/ptx/copies.cuh"
#include "kernels/nvidia/common/ptx/mma.cuh"

namespace attnd::cuda {
namespace {

using gpu::PackedWeight;

// Two rows of warps, each with `Tall` pieces of 16 tokens by `Wide` of 8 outputs.
template <int Tall, int Wide, int WarpsAcross, int Stages>
struct Shape {
  static constexpr int kTall = Tall;
  static constexpr int kWide = Wide;
  static constexpr int kStages = Stages;
  static constexpr int kTokens = 2 * Tall * 16;
  static constexpr int kOutputs = WarpsAcross * Wide * 8;
  static constexpr int kThreads = 2 * WarpsAcross * 32;
  static constexpr int kStageBytes = (kTokens + kOutputs) * PackedWeight::kRowBytes;
};

using Large = Shape<4, 4, 4, 3>;
using Small = Shape<1, 2, 2, 8>;

template <typename T, typename S>
class Block {
 public:
  __device__ __forceinline__ Block(const ProjectionArguments& arguments, char* ring)
      : arguments_(arguments),
        tile_(arguments.tiles[blockIdx.x]),
        ring_(ring),
        first_token_(threadIdx.x / 32 % 2 * S::kTall * 16),
        first_output_(threadIdx.x / 64 * S::kWide * 8) {}

  __device__ __forceinline__ void Run() {
    const int32_t slabs = arguments_.weight.slabs;
    volatile float total[kSums];
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] = 0;
#pragma unroll 1
    for (int32_t slab = 1 - S::kStages; slab < slabs; ++slab) {
      AwaitOwnCopies<S::kStages - 2>();
      __syncthreads();
      if (slab + S::kStages - 1 < slabs) Load(slab + S::kStages - 1);
      CommitCopies();
      if (slab >= 0) Add(StageOf(slab));
      if (slab >= kSlabsPerSum && (slab % kSlabsPerSum == 0 || slab == slabs - 1)) {
        Carry(total, slab == kSlabsPerSum, slab == slabs - 1);
      }
    }
    Store();
  }

 private:
  static constexpr int kSums = S::kTall * S::kWide * 4;
  static constexpr int kChunks = PackedWeight::kRowBytes / PackedWeight::kChunkBytes;
  static constexpr int kChunkElements = PackedWeight::kChunkBytes / sizeof(T);
  // Rounding grows with the length of a sum, so a long one is made in two levels.
  static constexpr int32_t kSlabsPerSum = 1024;
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

  __device__ __forceinline__ char* StageOf(int32_t slab) const {
    return ring_ + slab % S::kStages * S::kStageBytes;
  }

  // A stage has the tokens' rows and then the outputs', all swizzled as the weight is.
  static __device__ __forceinline__ char* ChunkAt(char* stage, int row, int chunk) {
    return stage + row * PackedWeight::kRowBytes + PackedWeight::ChunkOffset(row, chunk);
  }

  __device__ __forceinline__ void Load(int32_t slab) const {
    const PackedWeight& weight = arguments_.weight;
    char* stage = StageOf(slab);
    const int chunk = threadIdx.x % kChunks;
    const int32_t input = (slab * kChunks + chunk) * kChunkElements;
#pragma unroll
    for (int top = 0; top < S::kOutputs; top += S::kThreads / kChunks) {
      const int row = top + threadIdx.x / kChunks;
      const int32_t output = min(tile_.first_output + row, weight.rows - 1);
      CopyOrClear(
          SharedAddress(ChunkAt(stage, S::kTokens + row, chunk)),
          weight.data + weight.RowOffset(slab, output) + PackedWeight::ChunkOffset(row, chunk),
          true);
    }
#pragma unroll
    for (int top = 0; top < S::kTokens; top += S::kThreads / kChunks) {
      const int row = top + threadIdx.x / kChunks;
      const int32_t present = row < tile_.tokens ? arguments_.inputs - input : 0;
      const Bits* from = static_cast<const Bits*>(arguments_.x);
      if (present > 0) from += int64_t{tile_.first_token + row} * arguments_.inputs + input;
      char* to = ChunkAt(stage, row, chunk);
      if (arguments_.inputs % kChunkElements == 0) {
        CopyOrClear(SharedAddress(to), from, present > 0);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) {
        reinterpret_cast<Bits*>(to)[i] = i < present ? __ldg(from + i) : 0;
      }
    }
  }

  // Tensor cores truncate as they add, so each slab's product starts from zero.
  __device__ __forceinline__ void Add(char* stage) {
    constexpr int kSteps = PackedWeight::kRowBytes / kStepBytes;
    const int lane = LaneIndex();
    uint32_t weights[S::kWide][kSteps / 2][4];
#pragma unroll
    for (int i = 0; i < S::kWide * kSteps / 2; ++i) {
      const int row = S::kTokens + first_output_ + i / 2 * 8 + lane % 8;
      LoadMatrices<false>(weights[i / 2][i % 2], ChunkAt(stage, row, i % 2 * 4 + lane / 8));
    }
#pragma unroll
    for (int tall = 0; tall < S::kTall; ++tall) {
      float product[S::kWide * 4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t x[4];
        LoadMatrices<false>(
            x, ChunkAt(stage, first_token_ + tall * 16 + lane % 16, 2 * step + lane / 16));
#pragma unroll
        for (int wide = 0; wide < S::kWide; ++wide) {
          const uint32_t* pair = &weights[wide][step / 2][step % 2 * 2];
          Mma<T>(&product[4 * wide], x, pair[0], pair[1]);
        }
      }
#pragma unroll
      for (int i = 0; i < S::kWide * 4; ++i) sums_[tall * S::kWide * 4 + i] += product[i];
    }
  }

  // The last Carry leaves the whole total in the sums.
  __device__ __forceinline__ void Carry(volatile float* total, bool first, bool last) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float whole = first ? sums_[i] : total[i] + sums_[i];
      total[i] = whole;
      sums_[i] = last ? whole : 0;
    }
  }

  __device__ __forceinline__ void Store() const {
    const float* bias = arguments_.weight.bias;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int token = first_token_ + i / (4 * S::kWide) * 16 + RowOf(i / 2 % 2);
      const int output = first_output_ + ColumnOf(i / 4 % S::kWide * 2 + i % 2);
      if (token >= tile_.tokens || output >= tile_.outputs) continue;
      const int32_t column = tile_.first_output + output;
      static_cast<T*>(
          arguments_.y)[int64_t{tile_.first_token + token} * arguments_.outputs + column] =
          T(sums_[i] + (bias ? __ldg(bias + column) : 0));
    }
  }

  const ProjectionArguments& arguments_;
  const OutputTile tile_;
  char* const ring_;
  const int first_token_;  // The warp's first token in the tile.
  const int first_output_;
  float sums_[kSums];
};

template <typename T, typename S>
__global__ __launch_bounds__(S::kThreads) void Project(
    const __grid_constant__ ProjectionArguments arguments) {
  extern __shared__ __align__(128) char ring[];
  if (__syncthreads_or(threadIdx.x == 0 && arguments.cancel && __ldcv(arguments.cancel) != 0)) {
    return;
  }
  Block<T, S>(arguments, ring).Run();
}

template <typename T, typename S>
cudaError_t LaunchShape(const ProjectionArguments& arguments, cudaStream_t stream) {
  constexpr int kBytes = S::kStages * S::kStageBytes;
  const cudaError_t error = AllowSharedMemory<Project<T, S>>(kBytes);
  if (error != cudaSuccess) return error;
  Project<T, S><<<arguments.domains.total(), S::kThreads, kBytes, stream>>>(arguments);
  return cudaGetLastError();
}

cudaError_t Launch(const Projection& projection, const ProjectionPlan& plan,
                   const ProjectionArguments& arguments, int /*multiprocessors*/,
                   cudaStream_t stream) {
  const auto with_type = [&]<typename T>(T) {
    return plan.shape.tokens == Large::kTokens ? LaunchShape<T, Large>(arguments, stream)
                                               : LaunchShape<T, Small>(arguments, stream);
  };
  if (projection.dtype == DType::kF32) return with_type(float());
  return projection.dtype == DType::kF16 ? with_type(__half()) : with_type(__nv_bfloat16());
}

// A small tile has a sixteenth of a large one's products, but a quarter of its loads.
std::vector<TileShape> Shapes(const Projection& projection, int /*multiprocessors*/) {
  return {{Large::kTokens, Large::kOutputs, 1, projection.dtype == DType::kF32 ? 12.0F : 6.0F},
          {Small::kTokens, Small::kOutputs, 1, 1}};
}

}  // namespace

ProjectionSpec ProjectKernel() {
  return {.name = "cuda-project",
          .runs_on = IsAmpereOrLater,
          .supports = [](const Projection&) { return true; },
          .shapes = Shapes,
          .launch = Launch,
          .follows_tiles = true};
}

}  // namespace attnd::cuda
