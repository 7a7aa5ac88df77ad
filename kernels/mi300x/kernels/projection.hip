// A workgroup takes a square tile of y, and keeps its sums in registers. The plan's order of tiles
// decides which operand stays in L2.
//
// A step brings 16 KiB each of x and the weight through LDS, while the next is in flight. A smaller
// tile takes more inputs a step, so few tokens can spread a weight over all compute units and still
// keep memory busy. Every size adds the same products in the same order, so a token's bits do not
// depend on the plan.
#include "kernels/mi300x/common/mfma.h"
#include "kernels/mi300x/common/placement.h"
#include "kernels/mi300x/kernels/kernels.h"

namespace attnd::mi300x {
namespace {

using gpu::PackedWeight;
using gpu::ProjectionArguments;

constexpr int kChunks = PackedWeight::kRowBytes / sizeof(Chunk);  // In a line: one row of one slab.
constexpr int kLines = 128;
constexpr int kLoads = kLines * kChunks / kThreads;
constexpr int kWavesOnSimd = 2;
constexpr int kGeneralSize = 64;

struct Stage {
  RowTile<kLines, kChunks> x;
  RowTile<kLines, kChunks> weight;
};

// Rows and slabs past the last repeat the last, so that no load is conditional. Unless `Ragged`, a
// row of x is whole chunks.
template <typename T, int Size, bool Ragged>
class Operands {
 public:
  static constexpr int kSlabs = kLines / Size;  // The slabs in a step.

  ATTND_DEVICE Operands(const ProjectionArguments& arguments, const OutputTile& tile)
      : arguments_(arguments), tile_(tile) {
    Fetch(0);
  }

  // Stores the step that starts at `slab`, and starts to load the next.
  ATTND_DEVICE void StageAt(int32_t slab, Stage& stage) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      stage.x.Put(Line(i), OwnChunk(), Input(slab, i) < arguments_.inputs ? x_[i] : Chunk{});
      stage.weight.Put(Line(i), OwnChunk(), weight_[i]);
    }
    Fetch(slab + kSlabs);
  }

 private:
  static ATTND_DEVICE int OwnChunk() { return threadIdx.x % kChunks; }
  static ATTND_DEVICE int Line(int i) { return (threadIdx.x + i * kThreads) / kChunks; }
  static ATTND_DEVICE int32_t Input(int32_t slab, int i) {
    return ((slab + Line(i) / Size) * kChunks + OwnChunk()) * kInChunk<T>;
  }

  ATTND_DEVICE void Fetch(int32_t slab) {
    const PackedWeight& weight = arguments_.weight;
    const int32_t inputs = arguments_.inputs;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t token = tile_.first_token + min(Line(i) % Size, tile_.tokens - 1);
      const T* x = static_cast<const T*>(arguments_.x) + token * inputs;
      x_[i] = Ragged ? LoadPadded<Chunk>(x + Input(slab, i), inputs - Input(slab, i))
                     : Load<Chunk>(x + min(Input(slab, i), inputs - kInChunk<T>));
      const int32_t output = tile_.first_output + min(Line(i) % Size, tile_.outputs - 1);
      weight_[i] = Load<Chunk>(
          weight.data + weight.RowOffset(min(slab + Line(i) / Size, weight.slabs - 1), output) +
          PackedWeight::ChunkOffset(output, OwnChunk()));
    }
  }

  const ProjectionArguments& arguments_;
  const OutputTile& tile_;
  Chunk x_[kLoads];
  Chunk weight_[kLoads];
};

// A wave's quarter of the tile. The first wave computes all of a one-block tile.
template <typename T, int Size>
class Quarter {
 public:
  ATTND_DEVICE explicit Quarter(int wave)
      : token_block_(wave / 2 * kBlocks), output_block_(wave % 2 * kBlocks) {}

  ATTND_DEVICE bool IsIn(const OutputTile& tile) const {
    return token_block_ * kBlock < tile.tokens && output_block_ * kBlock < tile.outputs;
  }

  // Adds the products of one of a step's slabs.
  ATTND_DEVICE void Add(const Stage& stage, int slab) {
    const int first = slab * Size / kBlock;
#pragma unroll
    for (int span = 0; span < kChunks / 4; ++span) {
      Chunk x[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) x[i] = stage.x.Get(first + token_block_ + i, span);
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        const Chunk weight = stage.weight.Get(first + output_block_ + j, span);
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          // f32's tolerance needs errors that grow with the spans and not with the inputs.
          sums_[i][j] = sizeof(T) == 4 ? sums_[i][j] + MfmaSpan<T>(weight, x[i], Floats{})
                                       : MfmaSpan<T>(weight, x[i], sums_[i][j]);
        }
      }
    }
  }

  ATTND_DEVICE void Write(const ProjectionArguments& arguments, const OutputTile& tile) const {
    const int32_t first = tile.first_output + output_block_ * kBlock + 4 * Group();
    Floats biases[kBlocks] = {};
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      if (arguments.weight.bias && first + j * kBlock < arguments.outputs) {
        biases[j] = Load<Floats>(arguments.weight.bias + first + j * kBlock);
      }
    }
    AwaitLoads();
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const int token = (token_block_ + i) * kBlock + LaneInGroup();
        if (token >= tile.tokens) continue;
        T* y = static_cast<T*>(arguments.y) + int64_t{tile.first_token + token} * arguments.outputs;
        StoreColumns<true>(y, first + j * kBlock, arguments.outputs, sums_[i][j] + biases[j]);
      }
    }
  }

 private:
  static constexpr int kBlocks = CeilDiv(Size, 2 * kBlock);  // The blocks along each side.

  const int token_block_;
  const int output_block_;
  Floats sums_[kBlocks][kBlocks] = {};
};

template <typename T, int Size, bool Ragged>
ATTND_DEVICE void ProjectTile(const ProjectionArguments& arguments, uint32_t first_rank) {
  Stage& stage = Lds<Stage>();
  const OutputTile* entry = OwnEntry(arguments.tiles, arguments.domains, first_rank);
  if (entry == nullptr) return;
  const OutputTile tile = *entry;
  Operands<T, Size, Ragged> operands(arguments, tile);
  if (IsCancelled(arguments.cancel, &stage)) return;

  Quarter<T, Size> quarter(WaveIndex());
  const bool has_work = quarter.IsIn(tile);
  for (int32_t slab = 0; slab < arguments.weight.slabs; slab += operands.kSlabs) {
    operands.StageAt(slab, stage);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < operands.kSlabs; ++i) {
      if (has_work && slab + i < arguments.weight.slabs) quarter.Add(stage, i);
    }
    __syncthreads();
  }
  if (has_work) quarter.Write(arguments, tile);
}

template <typename T, int Size>
__global__ __launch_bounds__(kThreads,
                             kWavesOnSimd) void Project(const ProjectionArguments arguments,
                                                        uint32_t first_rank) {
  ProjectTile<T, Size, false>(arguments, first_rank);
}

template <typename T>
__global__ __launch_bounds__(kThreads,
                             kWavesOnSimd) void GeneralProject(const ProjectionArguments arguments,
                                                               uint32_t first_rank) {
  ProjectTile<T, kGeneralSize, true>(arguments, first_rank);
}

// A tile's steps are in proportion to its size. They take about as long as a load does, except in
// the largest tile, whose products take longer.
std::vector<TileShape> Shapes(const Projection& /*projection*/, int /*multiprocessors*/) {
  return {{.tokens = 128, .outputs = 128, .cost = 10},
          {.tokens = 64, .outputs = 64, .cost = 4},
          {.tokens = 32, .outputs = 32, .cost = 2},
          {.tokens = 16, .outputs = 16, .cost = 1}};
}

hipError_t Launch(const Projection& projection, const ProjectionPlan& plan,
                  const ProjectionArguments& arguments, int /*multiprocessors*/,
                  hipStream_t stream) {
  return WithHalfType(projection.dtype, [&]<typename T>(T) {
    if (plan.shape.tokens == 16) return LaunchOnLists<Project<T, 16>>(arguments, stream);
    if (plan.shape.tokens == 32) return LaunchOnLists<Project<T, 32>>(arguments, stream);
    if (plan.shape.tokens == 64) return LaunchOnLists<Project<T, 64>>(arguments, stream);
    return LaunchOnLists<Project<T, 128>>(arguments, stream);
  });
}

hipError_t LaunchGeneral(const Projection& projection, const ProjectionPlan& /*plan*/,
                         const ProjectionArguments& arguments, int /*multiprocessors*/,
                         hipStream_t stream) {
  return WithType(projection.dtype, [&]<typename T>(T) {
    return LaunchOnLists<GeneralProject<T>>(arguments, stream);
  });
}

}  // namespace

std::vector<gpu::ProjectionSpec> ProjectionKernels() {
  return {{.name = "mi300x-project",
           .runs_on = OnAnyGfx942,
           .supports =
               [](const Projection& projection) {
                 return projection.dtype != DType::kF32 && projection.inputs % kInChunk<Half> == 0;
               },
           .shapes = Shapes,
           .launch = Launch,
           .follows_tiles = true},
          {.name = "mi300x-project-general",
           .runs_on = OnAnyGfx942,
           .supports = [](const Projection&) { return true; },
           .shapes =
               [](const Projection&, int) {
                 return std::vector<TileShape>{{.tokens = kGeneralSize, .outputs = kGeneralSize}};
               },
           .launch = LaunchGeneral,
           .follows_tiles = true}};
}

}  // namespace attnd::mi300x
