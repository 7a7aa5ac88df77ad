// Projects too few tokens or outputs for whole tiles to fill the GPU. The weight is the products'
// tall operand, 16 outputs to a warp, and passes through a ring in shared memory. Every tile reads
// its tokens from L2, so wide tiles are cheaper. To keep enough blocks at work, a tile's inputs are
// then divided among the blocks of a cluster, and one of them finishes each warp's outputs.
#include <algorithm>
#include <bit>

#include "kernels/nvidia/ampere/project.h"
#include "kernels/nvidia/hopper/kernels.h"
#include "kernels/nvidia/hopper/project/slab_ring.cuh"
#include "kernels/nvidia/hopper/project/tiles.h"

namespace attnd::hopper {
namespace {

constexpr int kLoaders = 2;  // A warp for the weight and one for x.

struct Launch {
  cuda::ProjectionArguments arguments;
  CUtensorMap x;
  int outputs;  // The outputs of a tile.
  int parts;    // The blocks of a cluster.
  int log_parts;
  int stages;
};

// The tiles form one row or run at once, so both orders are the same, and none is looked up.
// The inboxes follow the ring.
template <typename T, int Tokens>
class Block {
 public:
  __device__ __forceinline__ Block(const Launch& launch, char* memory)
      : launch_(launch),
        weight_(launch.arguments.weight),
        ring_(memory, launch.outputs, launch.stages),
        part_(blockIdx.x & (launch.parts - 1)),
        first_output_((blockIdx.x >> launch.log_parts) * launch.outputs),
        first_token_(TokenBoxes{launch.arguments.tokens, Tokens}.StartOf(blockIdx.y * Tokens)),
        first_slab_(weight_.slabs * part_ >> launch.log_parts),
        slabs_((weight_.slabs * (part_ + 1) >> launch.log_parts) - first_slab_) {}

  __device__ __forceinline__ void Run() {
    const int warp = cuda::Uniform(threadIdx.x / 32);
    const int loader = warp - MultipliersOf(launch_.outputs);
    if (ElectOne()) Init(warp, loader);
    __syncthreads();
    if (launch_.parts > 1) asm volatile("barrier.cluster.arrive.relaxed;");
    if (loader >= 0) {
      if (ElectOne()) Load(loader == 0);
      __syncwarp();
      AwaitCluster();  // A warp that exits while its arrival is pending can hang the others.
      return;
    }
    AwaitCluster();
    const int32_t output = first_output_ + warp * kWarpRows;
    const bool used = warp * kWarpRows < launch_.outputs;
    Fragment<Tokens> sums;
    Multiply(warp, sums);
    if (used && (launch_.parts == 1 || Exchange(warp, sums))) Store(output, sums);
  }

 private:
  __device__ __forceinline__ void AwaitCluster() const {
    if (launch_.parts > 1) asm volatile("barrier.cluster.wait;");
  }

  // Lanes that each initialise a barrier take turns, with a fence each, which costs microseconds.
  __device__ __forceinline__ void Init(int warp, int loader) const {
    if (loader == 0) {
#pragma unroll
      for (Barrier& filled : ring_.barriers().filled) filled.Init(kLoaders);
    } else if (loader == 1) {
      PrefetchMap(launch_.x);
#pragma unroll
      for (Barrier& emptied : ring_.barriers().emptied)
        emptied.Init(MultipliersOf(launch_.outputs));
    } else {
      ring_.barriers().received[warp].Init(1);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void Load(bool weight) {
    const int rows = weight ? min(launch_.outputs, weight_.rows - first_output_)
                            : TokenBoxes{launch_.arguments.tokens, Tokens}.rows();
    const char* from = weight_.data + weight_.RowOffset(first_slab_, first_output_);
#pragma unroll 1
    for (int slab = first_slab_; slab < first_slab_ + slabs_;
         ++slab, from += weight_.RowOffset(1, 0)) {
      ring_.Fill(rows * kPieceRowBytes, [&](char* tall, char* wide, Barrier& filled) {
        if (weight) {
          StreamBytes(tall, from, rows * kPieceRowBytes, filled);
        } else {
          SendBox(wide, launch_.x, slab * kSwizzleElements, first_token_, filled);
        }
      });
    }
  }

  // The sums of the cluster's first block start from the bias, whose load then overlaps the first
  // slab's load.
  __device__ __forceinline__ void Multiply(int warp, Fragment<Tokens>& sums) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int32_t output = first_output_ + kWarpRows * warp + cuda::RowOf(row);
      const bool biased = weight_.bias && part_ == 0 && output < weight_.rows;
      const float bias = biased ? __ldg(weight_.bias + output) : 0;
#pragma unroll
      for (int slot = 0; slot < sums.kSlots; ++slot) sums.at(row, slot) = bias;
    }
    Pin(sums);
    ring_.template Multiply<T>(sums, warp, slabs_, /*add=*/true);
  }

  // Sends the sums to the block that finishes them, or if it is this one, adds the others'.
  __device__ __forceinline__ bool Exchange(int warp, Fragment<Tokens>& sums) const {
    constexpr int kFours = Tokens / 8;
    const int others = launch_.parts - 1;
    const int finisher = warp & others;
    Barrier& received = ring_.barriers().received[warp];
    float4* inbox = reinterpret_cast<float4*>(ring_.end()) +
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
  SlabRing<Tokens> ring_;
  const int part_;
  const int32_t first_output_;
  const int32_t first_token_;
  const int first_slab_;
  const int slabs_;
};

template <typename T, int Tokens>
__global__ __launch_bounds__(2 * kMostWidth + 32 * kLoaders) void ProjectSplit(
    const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char memory[];
  Block<T, Tokens>(launch, memory).Run();
}

template <typename T, int Tokens>
cudaError_t LaunchTiles(Launch& launch, const TileShape& shape, cudaStream_t stream) {
  const int down = CeilDiv(launch.arguments.tokens, Tokens);
  // More of the weight in flight only makes some blocks wait for others. Each row of tiles asks for
  // the same bytes.
  const int weight_in_flight = 72 * 1024 * down;
  const int stage_bytes = StageBytes(shape.outputs, Tokens);
  // The inboxes also hold what the last warpgroup reads past the ring.
  const int fixed_bytes =
      sizeof(SlabBarriers) + std::max(InboxBytes(shape), StageBytes(kWarpRows, 0));
  launch.stages =
      std::min(std::clamp(weight_in_flight / StageBytes(shape.outputs, 0), 4, kMostStages),
               (kMostSharedBytes - fixed_bytes) / stage_bytes);
  const cudaError_t error = cuda::AllowSharedMemory<ProjectSplit<T, Tokens>>(kMostSharedBytes);
  if (error != cudaSuccess) return error;
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(launch.parts), 1, 1};
  const cudaLaunchConfig_t config{
      .gridDim = dim3(launch.parts * CeilDiv(launch.arguments.outputs, shape.outputs), down),
      .blockDim = dim3(32 * (MultipliersOf(shape.outputs) + kLoaders)),
      .dynamicSmemBytes = static_cast<size_t>(fixed_bytes + launch.stages * stage_bytes),
      .stream = stream,
      .attrs = &cluster,
      .numAttrs = launch.parts > 1 ? 1u : 0u};
  return cudaLaunchKernelEx(&config, ProjectSplit<T, Tokens>, launch);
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
  return WithTypeAndWidth<kSplitTokens.least, kSplitTokens.most, kSplitTokens.step>(
      projection.dtype, shape.tokens,
      [&]<typename T, int Tokens>(T, std::integral_constant<int, Tokens>) {
        return LaunchTiles<T, Tokens>(launch, shape, stream);
      });
}

bool Supports(const Projection& projection) {
  return projection.dtype != DType::kF32 && cuda::HasPlainInputs(projection) &&
         projection.outputs % 2 == 0 && !projection.batch_invariant && PrefersSplit(projection);
}

}  // namespace

cuda::ProjectionSpec ProjectSplitKernel() {
  return {"hopper-project-split", IsHopper, Supports, SplitTiles, LaunchPlan};
}

}  // namespace attnd::hopper
