// The product with each head's matrix on mma.sync. A block takes one tile, and passes slabs of x
// and of the weight through a ring in shared memory. Both shapes of tile sum in the same order.
//
// DeepSeek-V3's k_up makes 512 outputs from 128 inputs, which is 102 flops for each byte of x and
// y. So even in prefill its stores matter, and each thread writes 16 bytes at once.
#include "kernels/gpu/kernels/latent/tiles.h"
#include "kernels/nvidia/ampere/head_product.h"
#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/ptx/copies.cuh"
#include "kernels/nvidia/common/ptx/mma.cuh"

namespace attnd::cuda {
namespace {

using gpu::PackedWeight;

constexpr int kRowBytes = PackedWeight::kRowBytes;
constexpr int kRowChunks = kRowBytes / PackedWeight::kChunkBytes;
constexpr int kChunkElements = PackedWeight::kChunkBytes / 2;
constexpr int kSlabElements = kRowChunks * kChunkElements;
constexpr int kWide = 4;  // A warp's pieces of 8 outputs.

// Two rows of warps, each with `Tall` pieces of 16 tokens.
template <int Tall, int WarpsAcross, int Stages>
struct Shape {
  static constexpr int kTall = Tall;
  static constexpr int kStages = Stages;
  static constexpr int kTokens = 2 * Tall * 16;
  static constexpr int kOutputs = WarpsAcross * kWide * 8;
  static constexpr int kThreads = 2 * WarpsAcross * 32;
  static constexpr int kStageBytes = (kTokens + kOutputs) * kRowBytes;
  using Tile = gpu::HeadTile<kTokens, kOutputs>;
};

using Large = Shape<4, 4, 3>;
using Small = Shape<1, 2, 4>;

template <typename T, typename S>
class Block {
 public:
  __device__ __forceinline__ Block(const HeadProduct& product, char* ring)
      : product_(product),
        tile_(product, blockIdx.x),
        ring_(ring),
        warp_token_(threadIdx.x / 32 % 2 * S::kTall * 16),
        warp_output_(threadIdx.x / 64 * kWide * 8) {}

  __device__ __forceinline__ void Run() {
    const int32_t slabs = (product_.inputs + kSlabElements - 1) / kSlabElements;
#pragma unroll 1
    for (int32_t next = 0; next < slabs + S::kStages - 1; ++next) {
      const int32_t slab = next - (S::kStages - 1);
      AwaitOwnCopies<S::kStages - 2>();
      __syncthreads();
      if (next < slabs) Load(next);
      CommitCopies();
      if (slab >= 0) Add(slab);
    }
    Store();
  }

 private:
  // A stage has the tokens' rows and then the outputs', swizzled.
  __device__ __forceinline__ char* ChunkAt(int32_t slab, int row, int chunk) const {
    return ring_ + slab % S::kStages * S::kStageBytes + row * kRowBytes +
           PackedWeight::ChunkOffset(row, chunk);
  }

  // A thread's sums are columns 2 c and 2 c + 1 of each piece, with c = lane % 4. In this order of
  // the rows, they are outputs 8 c to 8 c + 7 of its warp.
  static __device__ __forceinline__ int OutputOf(int row) {
    return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
  }

  // What lies outside either operand is zeros.
  __device__ __forceinline__ void Load(int32_t slab) const {
    const int chunk = threadIdx.x % kRowChunks;
    const int32_t input = slab * kSlabElements + chunk * kChunkElements;
    const auto copy = [&](int row, const void* operand, int64_t offset, bool has_row) {
      const bool present = has_row && input < product_.inputs;
      CopyOrClear(SharedAddress(ChunkAt(slab, row, chunk)),
                  static_cast<const T*>(operand) + (present ? offset + input : 0), present);
    };
#pragma unroll
    for (int top = 0; top < S::kOutputs; top += S::kThreads / kRowChunks) {
      const int row = top + threadIdx.x / kRowChunks;
      const int32_t output = tile_.first_output + OutputOf(row);
      copy(S::kTokens + row, product_.weight, tile_.WeightOffset(product_, output),
           output < product_.outputs);
    }
#pragma unroll
    for (int top = 0; top < S::kTokens; top += S::kThreads / kRowChunks) {
      const int row = top + threadIdx.x / kRowChunks;
      const int32_t token = tile_.first_token + row;
      copy(row, product_.x.data, product_.x.OffsetOf(token, tile_.head), token < product_.tokens);
    }
  }

  // Each load of the weight covers two steps.
  __device__ __forceinline__ void Add(int32_t slab) {
    const int lane = LaneIndex();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t weights[kWide][4];
#pragma unroll
      for (int wide = 0; wide < kWide; ++wide) {
        const int row = S::kTokens + warp_output_ + wide * 8 + lane % 8;
        LoadMatrices<false>(weights[wide], ChunkAt(slab, row, 4 * half + lane / 8));
      }
#pragma unroll
      for (int i = 0; i < 2 * S::kTall; ++i) {
        const int step = i / S::kTall;
        const int tall = i % S::kTall;
        uint32_t x[4];
        LoadMatrices<false>(
            x, ChunkAt(slab, warp_token_ + tall * 16 + lane % 16, 4 * half + 2 * step + lane / 16));
#pragma unroll
        for (int wide = 0; wide < kWide; ++wide) {
          Mma<T>(sums_[tall][wide], x, weights[wide][2 * step], weights[wide][2 * step + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void Store() const {
    const int32_t output = tile_.first_output + warp_output_ + LaneIndex() % 4 * kChunkElements;
#pragma unroll
    for (int i = 0; i < 2 * S::kTall; ++i) {
      const int32_t token = tile_.first_token + warp_token_ + i / 2 * 16 + RowOf(i % 2);
      if (token >= product_.tokens || output >= product_.outputs) continue;
      uint32_t pairs[kWide];
#pragma unroll
      for (int wide = 0; wide < kWide; ++wide) {
        pairs[wide] = Pack<T>(sums_[i / 2][wide][i % 2 * 2], sums_[i / 2][wide][i % 2 * 2 + 1]);
      }
      T* const y = static_cast<T*>(product_.y.data) + product_.y.OffsetOf(token, tile_.head);
      *reinterpret_cast<uint4*>(y + output) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  const HeadProduct& product_;
  const typename S::Tile tile_;
  char* const ring_;
  const int warp_token_;
  const int warp_output_;
  float sums_[S::kTall][kWide][4] = {};
};

template <typename T, typename S>
__global__ __launch_bounds__(S::kThreads, 2) void MultiplyHeadTiles(
    const __grid_constant__ HeadProduct product) {
  extern __shared__ __align__(128) char ring[];
  Block<T, S>(product, ring).Run();
}

template <typename T, typename S>
cudaError_t LaunchShape(const HeadProduct& product, cudaStream_t stream) {
  constexpr int kBytes = S::kStages * S::kStageBytes;
  const cudaError_t error = AllowSharedMemory<MultiplyHeadTiles<T, S>>(kBytes);
  if (error != cudaSuccess) return error;
  const cudaLaunchConfig_t config{.gridDim = static_cast<uint32_t>(S::Tile::CountOf(product)),
                                  .blockDim = dim3(S::kThreads),
                                  .dynamicSmemBytes = kBytes,
                                  .stream = stream};
  return cudaLaunchKernelEx(&config, MultiplyHeadTiles<T, S>, product);
}

template <typename T>
cudaError_t LaunchType(const HeadProduct& product, cudaStream_t stream) {
  return product.tokens <= 2 * Small::kTokens ? LaunchShape<T, Small>(product, stream)
                                              : LaunchShape<T, Large>(product, stream);
}

bool InWholeChunks(const HeadRows& rows, int32_t width) {
  return reinterpret_cast<uintptr_t>(rows.data) % PackedWeight::kChunkBytes == 0 &&
         (rows.token_pitch | rows.head_pitch | width) % kChunkElements == 0;
}

}  // namespace

cudaError_t LaunchHeadProduct(const HeadProduct& product, cudaStream_t stream) {
  if (product.dtype == DType::kF32 || !InWholeChunks(product.x, product.inputs) ||
      !InWholeChunks(product.y, product.outputs)) {
    return gpu::LaunchHeadProduct(product, stream);
  }
  return product.dtype == DType::kF16 ? LaunchType<__half>(product, stream)
                                      : LaunchType<__nv_bfloat16>(product, stream);
}

}  // namespace attnd::cuda
