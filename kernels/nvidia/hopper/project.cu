// Projects many tokens. A persistent block takes tiles of 128 tokens by up to 256 outputs: one warp
// loads, and two warpgroups multiply.
#include <algorithm>
#include <utility>

#include "kernels/nvidia/ampere/project.h"
#include "kernels/nvidia/common/tma.cuh"
#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/wgmma.cuh"

namespace attnd::hopper {
namespace {

constexpr int kTokens = 128;
constexpr int kWarps = 8;
constexpr int kThreads = 32 * (kWarps + 1);
// A warp's results leave through boxes of 16 rows of 64 bytes.
constexpr int kBoxOutputs = 32;
constexpr int kBoxBytes = 16 * kBoxOutputs * 2;

struct Launch {
  cuda::ProjectionArguments arguments;
  CUtensorMap x;
  CUtensorMap y;
  uint32_t first_tile;
  uint32_t end_tile;
};

template <int Outputs>
struct Shared {
  static constexpr int kBoxes = Outputs % 128 == 0 ? 4 : 2;
  static constexpr int kStages = (kMostSharedBytes - 1024 - kWarps * kBoxes * kBoxBytes) /
                                 ((kTokens + Outputs) * kPieceRowBytes);

  alignas(1024) char x[kStages][kTokens * kPieceRowBytes];
  char weight[kStages][Outputs * kPieceRowBytes];
  char boxes[kWarps][kBoxes][kBoxBytes];
  Ring<kStages> ring;
};

// Calls body(first token, first output) for each of the block's tiles.
template <typename Body>
__device__ __forceinline__ void ForEachTile(const Launch& launch, Body body) {
#pragma unroll 1
  for (uint32_t index = launch.first_tile + blockIdx.x; index < launch.end_tile;
       index += gridDim.x) {
    const OutputTile tile = launch.arguments.tiles[index];
    body(TokenBoxes{launch.arguments.tokens, kTokens}.StartOf(tile.first_token), tile.first_output);
  }
}

template <int Outputs>
__device__ __forceinline__ void Load(Shared<Outputs>& shared, const Launch& launch) {
  const gpu::PackedWeight& weight = launch.arguments.weight;
  const uint32_t x_bytes = TokenBoxes{launch.arguments.tokens, kTokens}.rows() * kPieceRowBytes;
  uint32_t use = 0;
  ForEachTile(launch, [&](int32_t token, int32_t output) {
    const uint32_t bytes = min(weight.rows - output, Outputs) * kPieceRowBytes;
#pragma unroll 1
    for (int32_t slab = 0; slab < weight.slabs; ++slab, ++use) {
      const uint32_t stage = shared.ring.StageOf(use);
      Barrier& filled = shared.ring.AwaitEmpty(use);
      filled.ArriveAndExpect(bytes + x_bytes);
      SendBytes(shared.weight[stage], weight.data + weight.RowOffset(slab, output), bytes, filled);
      SendBox(shared.x[stage], launch.x, slab * kSwizzleElements, token, filled);
    }
  });
}

// Writes a warp's 16 rows.
template <typename T, int Outputs>
__device__ __forceinline__ void Store(Shared<Outputs>& shared, const Launch& launch,
                                      const Fragment<Outputs>& sums, int warp, int32_t token,
                                      int32_t output) {
  const cuda::ProjectionArguments& arguments = launch.arguments;
  const float* bias = arguments.weight.bias;
  const int lane = cuda::LaneIndex();
#pragma unroll
  for (int first = 0; first < Outputs; first += kBoxOutputs) {
    if (token >= arguments.tokens || output + first >= arguments.outputs) break;
    constexpr int kBoxes = Shared<Outputs>::kBoxes;
    char* box = shared.boxes[warp][first / kBoxOutputs % kBoxes];
    // The previous tile's last store may have used any of the boxes.
    if (lane == 0) first == 0 ? AwaitStores<0>() : AwaitStores<kBoxes - 1>();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < kBoxOutputs; column += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int32_t at = output + first + column + cuda::ColumnOf(i / 2 * 2);
        const float2 plus = bias ? __ldg(reinterpret_cast<const float2*>(bias + at)) : float2{};
        const float* pair = &sums.values[(first + column) / 2 + 2 * i];
        pairs[i] = cuda::Pack<T>(pair[0] + plus.x, pair[1] + plus.y);
      }
      const int chunk = (column / 8 + lane / 16) ^ lane / 2 % 4;
      StoreMatrices(SharedAddress(box) + lane % 16 * 2 * kBoxOutputs + 16 * chunk, pairs[0],
                    pairs[1], pairs[2], pairs[3]);
    }
    FenceForCopies();
    __syncwarp();
    if (lane == 0) StoreBox(box, launch.y, output + first, token);
  }
}

template <typename T, int Outputs>
__device__ __forceinline__ void Compute(Shared<Outputs>& shared, const Launch& launch, int warp) {
  const Descriptor x(shared.x[0] + warp / 4 * 64 * kPieceRowBytes, 0);
  const Descriptor weight(shared.weight, 0);
  const auto release = [&](uint32_t use) {
    if (ElectOne()) shared.ring.Release(use);
  };
  uint32_t use = 0;
  Fragment<Outputs> sums;
  ForEachTile(launch, [&](int32_t token, int32_t output) {
#pragma unroll 1
    for (int32_t slab = 0; slab < launch.arguments.weight.slabs; ++slab, ++use) {
      const uint32_t stage = shared.ring.StageOf(use);
      shared.ring.AwaitFull(use);
      MultiplySlab<T>(sums, x, stage * sizeof(shared.x[0]), weight,
                      stage * sizeof(shared.weight[0]), slab > 0);
      AwaitProducts<1>();
      if (slab > 0) release(use - 1);
    }
    AwaitProducts<0>(sums);
    release(use - 1);
    Store<T>(shared, launch, sums, warp, token + 16 * warp, output);
  });
  if (cuda::LaneIndex() == 0) AwaitStores();
}

template <typename T, int Outputs>
__global__ __launch_bounds__(kThreads, 1) void Project(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Outputs>*>(memory);
  const uint32_t* cancel = launch.arguments.cancel;
  if (threadIdx.x == 0) {
    PrefetchMap(launch.x);
    PrefetchMap(launch.y);
    cuda::Prefetch(launch.arguments.tiles + launch.first_tile + blockIdx.x);
    shared.ring.Init(1, kWarps);
    FenceForCopies();
  }
  if (__syncthreads_or(threadIdx.x == 0 && cancel != nullptr && __ldcv(cancel) != 0)) return;
  const int warp = cuda::Uniform(threadIdx.x / 32);
  if (warp < kWarps) {
    Compute<T>(shared, launch, warp);
  } else if (ElectOne()) {
    Load(shared, launch);
  }
}

// Measured on an H200: a tile takes as long as if it had 20 more outputs, and the narrowest is
// bound by its multiprocessor's loads.
std::vector<TileShape> Shapes(const Projection& /*projection*/, int /*multiprocessors*/) {
  std::vector<TileShape> shapes;
  for (const int outputs : {256, 192, 128, 96, 64}) {
    shapes.push_back({kTokens, outputs, 1, std::max(outputs + 20.0F, 90.0F)});
  }
  return shapes;
}

// A long projection is cut into launches of about 0.7 ms. Short calls pass between them, and all
// but the first look for a cancellation.
template <typename T, int Outputs>
cudaError_t LaunchTiles(Launch& launch, int multiprocessors, cudaStream_t stream) {
  constexpr int64_t kSlabOutputs = 1200 * 256;
  constexpr int kBytes = sizeof(Shared<Outputs>);
  const cudaError_t error = cuda::AllowSharedMemory<Project<T, Outputs>>(kBytes);
  if (error != cudaSuccess) return error;
  const uint32_t tiles = launch.arguments.domains.total();
  const uint32_t slice =
      multiprocessors *
      CeilDiv<int64_t>(kSlabOutputs, (launch.arguments.weight.slabs + 4) * Outputs);
  const uint32_t* cancel = std::exchange(launch.arguments.cancel, nullptr);
  for (launch.first_tile = 0; launch.first_tile < tiles; launch.first_tile += slice) {
    launch.end_tile = std::min(tiles, launch.first_tile + slice);
    const uint32_t blocks =
        std::min<uint32_t>(multiprocessors, launch.end_tile - launch.first_tile);
    Project<T, Outputs><<<blocks, kThreads, kBytes, stream>>>(launch);
    launch.arguments.cancel = cancel;
  }
  return cudaGetLastError();
}

template <typename T>
auto LauncherFor(int outputs) {
  if (outputs == 64) return LaunchTiles<T, 64>;
  if (outputs == 96) return LaunchTiles<T, 96>;
  if (outputs == 128) return LaunchTiles<T, 128>;
  return outputs == 192 ? LaunchTiles<T, 192> : LaunchTiles<T, 256>;
}

cudaError_t LaunchPlan(const Projection& projection, const ProjectionPlan& plan,
                       const cuda::ProjectionArguments& arguments, int multiprocessors,
                       cudaStream_t stream) {
  Launch launch{.arguments = arguments};
  for (const cudaError_t error :
       {EncodeMatrixMap(launch.x, arguments.x, projection.tokens, projection.inputs,
                        TokenBoxes{projection.tokens, kTokens}.rows(), kSwizzleElements),
        EncodeMatrixMap(launch.y, arguments.y, projection.tokens, projection.outputs, 16,
                        kBoxOutputs)}) {
    if (error != cudaSuccess) return error;
  }
  const auto launch_tiles = projection.dtype == DType::kF16
                                ? LauncherFor<__half>(plan.shape.outputs)
                                : LauncherFor<__nv_bfloat16>(plan.shape.outputs);
  return launch_tiles(launch, multiprocessors, stream);
}

bool Supports(const Projection& projection) {
  return projection.dtype != DType::kF32 && cuda::HasPlainInputs(projection) &&
         projection.outputs % 8 == 0;
}

}  // namespace

cuda::ProjectionSpec ProjectKernel() {
  return {"hopper-project", IsHopper, Supports, Shapes, LaunchPlan, /*follows_tiles=*/true};
}

}  // namespace attnd::hopper
