// Projects many tokens. A persistent block computes whole tiles: one warp loads, and up to three
// warpgroups multiply. Either operand can be the tall one, so either side of a tile can be fitted
// to the call.
#include <algorithm>
#include <utility>

#include "kernels/nvidia/ampere/project.h"
#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/project/epilogue.cuh"
#include "kernels/nvidia/hopper/project/slab_ring.cuh"
#include "kernels/nvidia/hopper/project/tiles.h"

namespace attnd::hopper {
namespace {

struct Launch {
  cuda::ProjectionArguments arguments;
  CUtensorMap x;
  CUtensorMap y;
  int height;
  int stages;
  // The launch's range of the plan's tiles. It is empty where they all run at once: the grid then
  // has their shape, and no copy waits for a tile to be looked up.
  uint32_t first_tile;
  uint32_t end_tile;
};

template <typename T, int Width, bool WeightIsTall>
class Block {
 public:
  __device__ __forceinline__ Block(const Launch& launch, char* memory)
      : launch_(launch),
        arguments_(launch.arguments),
        ring_(memory, launch.height, launch.stages) {}

  __device__ __forceinline__ void Run() {
    const int warp = cuda::Uniform(threadIdx.x / 32);
    const int multipliers = MultipliersOf(launch_.height);
    if (ElectOne()) Init(warp, multipliers);
    const uint32_t* cancel = arguments_.cancel;
    if (__syncthreads_or(threadIdx.x == 0 && cancel != nullptr && __ldcv(cancel) != 0)) return;
    if (warp < multipliers) {
      Compute(warp);
    } else if (ElectOne()) {
      Load();
    }
  }

 private:
  __device__ __forceinline__ void Init(int warp, int multipliers) const {
    if (warp == 0) {
#pragma unroll
      for (Barrier& filled : ring_.barriers().filled) filled.Init(1);
    } else if (warp == 1) {
#pragma unroll
      for (Barrier& emptied : ring_.barriers().emptied) emptied.Init(multipliers);
    } else if (warp == multipliers) {
      PrefetchMap(launch_.x);
      if (launch_.end_tile > 0) cuda::Prefetch(arguments_.tiles + index_);
      PrefetchMap(launch_.y);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // The part of y that the block's present tile writes.
  __device__ __forceinline__ OutputTile Tile() const {
    const TokenBoxes boxes{arguments_.tokens, WeightIsTall ? Width : launch_.height};
    const int32_t outputs = WeightIsTall ? launch_.height : Width;
    int32_t token = blockIdx.x * boxes.tile_tokens;
    int32_t output = blockIdx.y * outputs;
    if (launch_.end_tile > 0) {
      token = arguments_.tiles[index_].first_token;
      output = arguments_.tiles[index_].first_output;
    }
    return {boxes.StartOf(token), boxes.rows(), output, min(outputs, arguments_.outputs - output)};
  }

  __device__ __forceinline__ bool NextTile() { return (index_ += gridDim.x) < launch_.end_tile; }

  __device__ __forceinline__ void Load() {
    const gpu::PackedWeight& weight = arguments_.weight;
    do {
      const OutputTile tile = Tile();
      const char* rows = weight.data + weight.RowOffset(0, tile.first_output);
#pragma unroll 1
      for (int32_t slab = 0; slab < weight.slabs; ++slab, rows += weight.RowOffset(1, 0)) {
        ring_.Fill(
            StageBytes(tile.tokens, tile.outputs), [&](char* tall, char* wide, Barrier& filled) {
              SendBytes(WeightIsTall ? tall : wide, rows, tile.outputs * kPieceRowBytes, filled);
              SendBox(WeightIsTall ? wide : tall, launch_.x, slab * kSwizzleElements,
                      tile.first_token, filled);
            });
      }
    } while (NextTile());
  }

  __device__ __forceinline__ void Compute(int warp) {
    const Epilogue<T, Width, WeightIsTall> epilogue(arguments_, launch_.y, ring_.end(), warp);
    Fragment<Width> sums;
    do {
      const OutputTile tile = Tile();
      if (const int output = 8 * threadIdx.x; arguments_.weight.bias && output < tile.outputs) {
        cuda::Prefetch(arguments_.weight.bias + tile.first_output + output);
      }
      ring_.template Multiply<T>(sums, warp, arguments_.weight.slabs, /*add=*/false);
      epilogue.Store(sums, tile);
    } while (NextTile());
    if (cuda::LaneIndex() == 0) AwaitStores();
  }

  const Launch& launch_;
  const cuda::ProjectionArguments& arguments_;
  SlabRing<Width> ring_;
  uint32_t index_ = launch_.first_tile + blockIdx.x;
};

template <typename T, int Width, bool WeightIsTall>
__global__ __launch_bounds__(2 * MostWholeHeight(Width) + 32,
                             1) void Project(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char memory[];
  Block<T, Width, WeightIsTall>(launch, memory).Run();
}

using Kernel = void (*)(Launch);

template <bool WeightIsTall>
cudaError_t FindKernel(DType dtype, int width, Kernel& kernel) {
  constexpr Sides kWidths = WeightIsTall ? kWholeTokens : kWholeOutputs;
  return WithTypeAndWidth<kWidths.least, kWidths.most, kWidths.step>(
      dtype, width, [&]<typename T, int Width>(T, std::integral_constant<int, Width>) {
        kernel = Project<T, Width, WeightIsTall>;
        return cuda::AllowSharedMemory<Project<T, Width, WeightIsTall>>(kMostSharedBytes);
      });
}

// A long projection is cut into launches of about 0.7 ms. Short calls pass between them, and all
// but the first look for a cancellation.
cudaError_t LaunchTiles(Kernel kernel, Launch& launch, const TileShape& shape, int width,
                        int multiprocessors, cudaStream_t stream) {
  constexpr int64_t kSlabSums = 1200 * 128 * 256;
  cuda::ProjectionArguments& arguments = launch.arguments;
  const int multipliers = MultipliersOf(launch.height);
  const int stage_bytes = StageBytes(launch.height, width);
  const int fixed_bytes = sizeof(SlabBarriers) + multipliers * BoxesFor(width) * sizeof(Box);
  launch.stages = std::min(kMostStages, (kMostSharedBytes - fixed_bytes) / stage_bytes);
  const auto run = [&](dim3 grid) {
    kernel<<<grid, 32 * (multipliers + 1), fixed_bytes + launch.stages * stage_bytes, stream>>>(
        launch);
  };

  const uint32_t* cancel = std::exchange(arguments.cancel, nullptr);
  const dim3 all(CeilDiv(arguments.tokens, shape.tokens),
                 CeilDiv(arguments.outputs, shape.outputs));
  if (int64_t{all.x} * all.y <= multiprocessors) {
    run(all);
    return cudaGetLastError();
  }
  const uint32_t tiles = arguments.domains.total();
  const int64_t tile_sums = int64_t{arguments.weight.slabs + 4} * shape.tokens * shape.outputs;
  const uint32_t slice = multiprocessors * CeilDiv(kSlabSums, tile_sums);
  for (; launch.first_tile < tiles; launch.first_tile += slice) {
    launch.end_tile = std::min(tiles, launch.first_tile + slice);
    run(std::min<uint32_t>(multiprocessors, launch.end_tile - launch.first_tile));
    arguments.cancel = cancel;
  }
  return cudaGetLastError();
}

cudaError_t LaunchPlan(const Projection& projection, const ProjectionPlan& plan,
                       const cuda::ProjectionArguments& arguments, int multiprocessors,
                       cudaStream_t stream) {
  const std::optional<TileLayout> layout = LayoutOf(plan.shape);
  if (!layout) return cudaErrorInvalidValue;
  Launch launch{.arguments = arguments, .height = layout->height};
  Kernel kernel = nullptr;
  const auto find = layout->weight_is_tall ? FindKernel<true> : FindKernel<false>;
  for (const cudaError_t error :
       {find(projection.dtype, layout->width, kernel),
        EncodeMatrixMap(launch.x, arguments.x, projection.tokens, projection.inputs,
                        TokenBoxes{projection.tokens, plan.shape.tokens}.rows(), kSwizzleElements),
        EncodeMatrixMap(launch.y, arguments.y, projection.tokens, projection.outputs, kBoxTokens,
                        kBoxOutputs)}) {
    if (error != cudaSuccess) return error;
  }
  return LaunchTiles(kernel, launch, plan.shape, layout->width, multiprocessors, stream);
}

bool Supports(const Projection& projection) {
  return projection.dtype != DType::kF32 && cuda::HasPlainInputs(projection) &&
         projection.outputs % 8 == 0;
}

}  // namespace

cuda::ProjectionSpec ProjectKernel() {
  return {"hopper-project", IsHopper, Supports, WholeTiles, LaunchPlan, /*follows_tiles=*/true};
}

}  // namespace attnd::hopper
