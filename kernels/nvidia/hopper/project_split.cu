// Projects too few tokens or outputs for whole tiles to fill the GPU. The weight is the products'
// tall operand, 16 outputs to a warp, and passes through a ring in shared memory. Every tile reads
// its tokens from L2, so wide tiles are cheaper. To keep enough blocks at work, a tile's inputs are
// then divided among the blocks of a cluster, and one of them finishes each warp's outputs.
#include <algorithm>
#include <bit>

#include "kernels/nvidia/ampere/project.h"
#include "kernels/nvidia/common/tma.cuh"
#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/wgmma.cuh"

namespace attnd::hopper {
namespace {

constexpr int kMostTokens = 128;
constexpr int kWarpOutputs = 16;
constexpr int kGroupOutputs = 64;
constexpr int kMostOutputs = 256;
constexpr int kLoaders = 2;  // A warp for the weight and one for x.
constexpr int kMostStages = 16;

struct Launch {
  cuda::ProjectionArguments arguments;
  CUtensorMap x;
  int outputs;  // The outputs of a tile.
  int parts;    // The blocks of a cluster.
  int log_parts;
  int stages;
};

// Shared memory holds this, the ring, and the inboxes.
struct alignas(1024) Barriers {
  Barrier filled[kMostStages];
  Barrier emptied[kMostStages];
  Barrier received[kMostOutputs / kWarpOutputs];
};

// A stage has the outputs' rows and then the tokens'. The last warpgroup may read past the outputs,
// which makes sums that nothing uses.
ATTND_SHARED int StageBytes(int tokens, int outputs) { return (tokens + outputs) * kPieceRowBytes; }
ATTND_SHARED int Multipliers(int outputs) { return RoundUp(outputs, kGroupOutputs) / kWarpOutputs; }

// The tiles form one row or run at once, so both orders are the same, and none is looked up.
template <typename T, int Tokens>
class Block {
 public:
  __device__ __forceinline__ Block(const Launch& launch, char* memory)
      : launch_(launch),
        weight_(launch.arguments.weight),
        barriers_(*reinterpret_cast<Barriers*>(memory)),
        ring_(memory + sizeof(Barriers)),
        stage_bytes_(StageBytes(Tokens, launch.outputs)),
        part_(blockIdx.x & (launch.parts - 1)),
        first_output_((blockIdx.x >> launch.log_parts) * launch.outputs),
        first_token_(TokenBoxes{launch.arguments.tokens, Tokens}.StartOf(blockIdx.y * Tokens)),
        first_slab_(weight_.slabs * part_ >> launch.log_parts),
        slabs_((weight_.slabs * (part_ + 1) >> launch.log_parts) - first_slab_) {}

  __device__ __forceinline__ void Run() {
    const int warp = cuda::Uniform(threadIdx.x / 32);
    const int loader = warp - Multipliers(launch_.outputs);
    if (ElectOne()) Init(warp, loader);
    __syncthreads();
    if (launch_.parts > 1) asm volatile("barrier.cluster.arrive.relaxed;");
    if (loader >= 0) {
      if (ElectOne()) Load(loader == 0);
      return;
    }
    if (launch_.parts > 1) asm volatile("barrier.cluster.wait;");
    const int32_t output = first_output_ + warp * kWarpOutputs;
    const bool used = warp * kWarpOutputs < launch_.outputs;
    Fragment<Tokens> sums;
    Multiply(warp, sums);
    if (used && (launch_.parts == 1 || Exchange(warp, sums))) Store(output, sums);
  }

 private:
  // Lanes that each initialise a barrier take turns, with a fence each, which costs microseconds.
  __device__ __forceinline__ void Init(int warp, int loader) const {
    if (loader == 0) {
#pragma unroll
      for (Barrier& filled : barriers_.filled) filled.Init(kLoaders);
    } else if (loader == 1) {
      PrefetchMap(launch_.x);
#pragma unroll
      for (Barrier& emptied : barriers_.emptied) emptied.Init(Multipliers(launch_.outputs));
    } else {
      barriers_.received[warp].Init(1);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void Load(bool weight) const {
    const int rows = weight ? min(launch_.outputs, weight_.rows - first_output_)
                            : TokenBoxes{launch_.arguments.tokens, Tokens}.rows();
    uint32_t parity = 1;
#pragma unroll 1
    for (int slab = first_slab_, stage = 0; slab < first_slab_ + slabs_; ++slab) {
      char* to = ring_ + stage * stage_bytes_;
      Barrier& filled = barriers_.filled[stage];
      barriers_.emptied[stage].Wait(parity);
      filled.ArriveAndExpect(rows * kPieceRowBytes);
      if (weight) {
        StreamBytes(to, weight_.data + weight_.RowOffset(slab, first_output_),
                    rows * kPieceRowBytes, filled);
      } else {
        SendBox(to + launch_.outputs * kPieceRowBytes, launch_.x, slab * kSwizzleElements,
                first_token_, filled);
      }
      if (++stage == launch_.stages) stage = 0, parity ^= 1;
    }
  }

  // The sums of the cluster's first block start from the bias, whose load then overlaps the first
  // slab's load.
  __device__ __forceinline__ void Multiply(int warp, Fragment<Tokens>& sums) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int32_t output = first_output_ + kWarpOutputs * warp + cuda::RowOf(row);
      const bool biased = weight_.bias && part_ == 0 && output < weight_.rows;
      const float bias = biased ? __ldg(weight_.bias + output) : 0;
#pragma unroll
      for (int slot = 0; slot < sums.kSlots; ++slot) sums.at(row, slot) = bias;
    }
    const Descriptor weight(ring_ + warp / 4 * kGroupOutputs * kPieceRowBytes, 0);
    const Descriptor tokens(ring_ + launch_.outputs * kPieceRowBytes, 0);
    uint32_t parity = 0;
    Pin(sums);
#pragma unroll 1
    for (int slab = 0, stage = 0, before = 0; slab < slabs_; ++slab) {
      barriers_.filled[stage].Wait(parity);
      MultiplySlab<T>(sums, weight, stage * stage_bytes_, tokens, stage * stage_bytes_, true);
      AwaitProducts<1>();
      if (slab > 0 && ElectOne()) barriers_.emptied[before].Arrive();
      before = stage;
      if (++stage == launch_.stages) stage = 0, parity ^= 1;
    }
    AwaitProducts<0>(sums);
  }

  // Sends the sums to the block that finishes them, or if it is this one, adds the others'.
  __device__ __forceinline__ bool Exchange(int warp, Fragment<Tokens>& sums) const {
    constexpr int kFours = Tokens / 8;
    const int others = launch_.parts - 1;
    const int finisher = warp & others;
    Barrier& received = barriers_.received[warp];
    float4* inbox = reinterpret_cast<float4*>(ring_ + launch_.stages * stage_bytes_) +
                    (warp >> launch_.log_parts) * others * kFours * 32 + cuda::LaneIndex();
    if (part_ != finisher) {
      inbox += (part_ - (part_ > finisher)) * kFours * 32;
#pragma unroll
      for (int i = 0; i < kFours; ++i)
        SendFour(inbox + 32 * i, &sums.values[4 * i], received, finisher);
      return false;
    }
    if (ElectOne()) received.ArriveAndExpect(others * kFours * 32 * sizeof(float4));
    received.Wait(0);
#pragma unroll 1
    for (int other = 0; other < others; ++other, inbox += kFours * 32) {
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float4 four = inbox[32 * i];
        float* own = &sums.values[4 * i];
        own[0] += four.x, own[1] += four.y, own[2] += four.z, own[3] += four.w;
      }
    }
    return true;
  }

  // Each 8 x 8 piece is transposed, so that a thread has two outputs of one token.
  __device__ __forceinline__ void Store(int32_t first_output, Fragment<Tokens>& sums) const {
    const cuda::ProjectionArguments& arguments = launch_.arguments;
    const int32_t token = first_token_ + cuda::RowOf(0);
    const int32_t output = first_output + cuda::ColumnOf(0);
    uint16_t* y = static_cast<uint16_t*>(arguments.y) + int64_t{token} * arguments.outputs + output;
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      uint32_t pair = cuda::Pack<T>(sums.values[2 * i], sums.values[2 * i + 1]);
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
      if (token + i / 2 * 8 < arguments.tokens && output + i % 2 * 8 < arguments.outputs) {
        *reinterpret_cast<uint32_t*>(y + i / 2 * 8 * arguments.outputs + i % 2 * 8) = pair;
      }
    }
  }

  const Launch& launch_;
  const gpu::PackedWeight& weight_;
  Barriers& barriers_;
  char* const ring_;
  const int stage_bytes_;
  const int part_;
  const int32_t first_output_;
  const int32_t first_token_;
  const int first_slab_;
  const int slabs_;
};

template <typename T, int Tokens>
__global__ __launch_bounds__(2 * kMostOutputs + 32 * kLoaders) void ProjectSplit(
    const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char memory[];
  Block<T, Tokens>(launch, memory).Run();
}

int InboxBytes(const TileShape& shape) {
  return CeilDiv(shape.outputs / kWarpOutputs, shape.workers) * (shape.workers - 1) * kWarpOutputs *
         shape.tokens * static_cast<int>(sizeof(float));
}

// In nanoseconds, from measurements on an H200. A slab takes as long as the block's loads, its
// products or its share of the memory. Of equal tiles, those that read less of x from L2 are
// quicker.
float CostOf(const Projection& projection, const TileShape& shape, int64_t blocks_at_once) {
  const int slabs = CeilDiv(CeilDiv(projection.inputs, kSwizzleElements), shape.workers);
  const float loads = std::max(2.3F * shape.outputs, 1.1F * (shape.outputs + shape.tokens));
  const float products = 0.3F * Multipliers(shape.outputs) * shape.tokens;
  const float memory =
      0.029F * shape.outputs * blocks_at_once / CeilDiv(projection.tokens, shape.tokens);
  const float rereads = 0.001F * shape.tokens * blocks_at_once;
  return 2000 + 500 * (shape.workers - 1) + slabs * (std::max({loads, products, memory}) + rereads);
}

// Clusters of four cannot use every multiprocessor.
std::vector<TileShape> Shapes(const Projection& projection, int multiprocessors) {
  const int tokens = std::clamp<int>(std::bit_ceil<uint32_t>(projection.tokens), 32, kMostTokens);
  const int64_t down = CeilDiv(projection.tokens, tokens);
  std::vector<TileShape> shapes;
  for (const int parts : {1, 2, 4}) {
    for (int outputs = 2 * kWarpOutputs; outputs <= kMostOutputs; outputs += kWarpOutputs) {
      TileShape shape{tokens, outputs, parts};
      const int64_t blocks = down * CeilDiv(projection.outputs, outputs) * parts;
      if (parts > CeilDiv(projection.inputs, kSwizzleElements) || InboxBytes(shape) > 64 * 1024 ||
          (parts == 4 && 8 * blocks > 7 * multiprocessors)) {
        continue;
      }
      shape.cost = CostOf(projection, shape, std::min<int64_t>(blocks, multiprocessors));
      shapes.push_back(shape);
    }
  }
  return shapes;
}

template <typename T, int Tokens>
cudaError_t LaunchTiles(Launch& launch, const TileShape& shape, cudaStream_t stream) {
  // More of the weight in flight only makes some blocks wait for others.
  constexpr int kWeightInFlight = 72 * 1024;
  const int stage_bytes = StageBytes(Tokens, shape.outputs);
  // The inboxes also hold what the last warpgroup reads past the ring.
  const int fixed_bytes =
      sizeof(Barriers) + std::max(InboxBytes(shape), StageBytes(0, kWarpOutputs));
  launch.stages =
      std::min(std::clamp(kWeightInFlight / StageBytes(0, shape.outputs), 4, kMostStages),
               (kMostSharedBytes - fixed_bytes) / stage_bytes);
  const cudaError_t error = cuda::AllowSharedMemory<ProjectSplit<T, Tokens>>(kMostSharedBytes);
  if (error != cudaSuccess) return error;
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(launch.parts), 1, 1};
  const cudaLaunchConfig_t config{
      .gridDim = dim3(launch.parts * CeilDiv(launch.arguments.outputs, shape.outputs),
                      CeilDiv(launch.arguments.tokens, Tokens)),
      .blockDim = dim3(32 * (Multipliers(shape.outputs) + kLoaders)),
      .dynamicSmemBytes = static_cast<size_t>(fixed_bytes + launch.stages * stage_bytes),
      .stream = stream,
      .attrs = &cluster,
      .numAttrs = launch.parts > 1 ? 1u : 0u};
  return cudaLaunchKernelEx(&config, ProjectSplit<T, Tokens>, launch);
}

template <typename T>
auto LauncherFor(int tokens) {
  if (tokens == 32) return LaunchTiles<T, 32>;
  return tokens == 64 ? LaunchTiles<T, 64> : LaunchTiles<T, kMostTokens>;
}

cudaError_t LaunchPlan(const Projection& projection, const ProjectionPlan& plan,
                       const cuda::ProjectionArguments& arguments, int /*multiprocessors*/,
                       cudaStream_t stream) {
  const TileShape& shape = plan.shape;
  Launch launch{.arguments = arguments,
                .outputs = shape.outputs,
                .parts = shape.workers,
                .log_parts = std::countr_zero<unsigned>(shape.workers)};
  const cudaError_t error =
      EncodeMatrixMap(launch.x, arguments.x, projection.tokens, projection.inputs,
                      TokenBoxes{projection.tokens, shape.tokens}.rows(), kSwizzleElements);
  if (error != cudaSuccess) return error;
  const auto launch_tiles = projection.dtype == DType::kF16
                                ? LauncherFor<__half>(shape.tokens)
                                : LauncherFor<__nv_bfloat16>(shape.tokens);
  return launch_tiles(launch, shape, stream);
}

// With more tokens, it takes long sums whose smallest whole tiles would leave half of the GPU idle.
bool Supports(const Projection& projection) {
  const int64_t tiles =
      int64_t{CeilDiv(projection.tokens, kMostTokens)} * CeilDiv(projection.outputs, kGroupOutputs);
  return projection.dtype != DType::kF32 && cuda::HasPlainInputs(projection) &&
         projection.outputs % 2 == 0 && !projection.batch_invariant &&
         (projection.tokens <= 64 || (tiles <= 64 && projection.inputs >= 2048));
}

}  // namespace

cuda::ProjectionSpec ProjectSplitKernel() {
  return {"hopper-project-split", IsHopper, Supports, Shapes, LaunchPlan};
}

}  // namespace attnd::hopper
