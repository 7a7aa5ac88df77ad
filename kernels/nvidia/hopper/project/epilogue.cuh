// Adds the bias to a warp's sums, rounds them, and writes them to y through shared memory.
#pragma once

#include "kernels/nvidia/common/launch.h"
#include "kernels/nvidia/common/ptx/fragment.cuh"
#include "kernels/nvidia/common/tma.cuh"
#include "kernels/nvidia/hopper/project/tiles.h"

namespace attnd::hopper {

// Results leave in boxes of 16 tokens by 64 bytes.
inline constexpr int kBoxTokens = 16;
inline constexpr int kBoxOutputs = 32;

struct alignas(1024) Box {
  uint4 chunks[kBoxTokens][kBoxOutputs / 8];

  __device__ __forceinline__ uint4& at(int token, int chunk) {
    return chunks[token][chunk ^ token / 2 % 4];
  }
};

// For each warp. A wide tile leaves room for four, since the ring could not have another stage.
constexpr int BoxesFor(int width) { return width > 208 ? 4 : 2; }

// A step takes 32 columns of the sums. Where those are outputs, they fill the warp's own box. Where
// they are tokens, a warp has only half of each row, so two warps fill both of their boxes
// together.
template <typename T, int Width, bool WeightIsTall>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const cuda::ProjectionArguments& arguments,
                                      const CUtensorMap& y, char* boxes, int warp)
      : arguments_(arguments), y_(y), boxes_(reinterpret_cast<Box*>(boxes)), warp_(warp) {}

  // `tile` lies within y. Its first token need not be a multiple of anything.
  __device__ __forceinline__ void Store(cuda::Fragment<Width>& sums, const OutputTile& tile) const {
    const int row = WeightIsTall ? warp_ / 2 * kBoxOutputs : warp_ * kBoxTokens;
    if (row >= (WeightIsTall ? tile.outputs : tile.tokens)) return;
    const int columns = WeightIsTall ? tile.tokens : tile.outputs;
    if (arguments_.weight.bias != nullptr) AddBias(sums, tile.first_output);
#pragma unroll
    for (int first = 0; first < Width; first += kStepColumns) {
      if (first >= columns) break;
      // The previous tile's last store may have used any of the boxes.
      if (cuda::LaneIndex() == 0) first == 0 ? AwaitStores<0>() : AwaitStores<kBoxes - 1>();
      Synchronize();
      Stage(sums, first);
      if (first + 16 < Width) Stage(sums, first + 16);
      FenceForCopies();
      Synchronize();
      const int column = first + (WeightIsTall ? warp_ % 2 * kBoxTokens : 0);
      if (column >= columns) break;
      const int token = WeightIsTall ? column : row;
      const int output = WeightIsTall ? row : column;
      // TMA clips only at y's edges, so it cannot write a box that reaches into the next tile.
      if (first + kStepColumns > Width && (!WeightIsTall || column + kBoxTokens > Width)) {
        CopyPart(BoxOf(warp_, first), tile, token, output);
      } else if (cuda::LaneIndex() == 0) {
        StoreBox(&BoxOf(warp_, first), y_, tile.first_output + output, tile.first_token + token);
      }
    }
  }

 private:
  static constexpr int kStepColumns = 32;
  static constexpr int kBoxes = BoxesFor(Width);

  __device__ __forceinline__ Box& BoxOf(int warp, int column) const {
    return boxes_[warp * kBoxes + column / kStepColumns % kBoxes];
  }

  __device__ __forceinline__ void Synchronize() const {
    __syncwarp();
    if constexpr (WeightIsTall) asm volatile("bar.sync %0, 64;" ::"r"(1 + warp_ / 2) : "memory");
  }

  // Sums that lie outside y take any bias.
  __device__ __forceinline__ void AddBias(cuda::Fragment<Width>& sums, int32_t first_output) const {
    const float* bias = arguments_.weight.bias;
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
      float2 pair;
      if constexpr (WeightIsTall) {
        const int32_t output = first_output + warp_ * kWarpRows + cuda::RowOf(i % 2);
        pair.x = pair.y = __ldg(bias + min(output, arguments_.outputs - 1));
      } else {
        const int32_t output = first_output + cuda::ColumnOf(i / 2 * 2);
        pair = __ldg(reinterpret_cast<const float2*>(bias + min(output, arguments_.outputs - 2)));
      }
      sums.values[2 * i] += pair.x, sums.values[2 * i + 1] += pair.y;
    }
  }

  // Puts 16 columns into a box.
  __device__ __forceinline__ void Stage(const cuda::Fragment<Width>& sums, int column) const {
    uint32_t pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = column / 2 + 2 * i;
      if (at < Width / 2) pairs[i] = cuda::Pack<T>(sums.values[at], sums.values[at + 1]);
    }
    const int lane = cuda::LaneIndex();
    const int half = column / 16 % 2;
    if constexpr (WeightIsTall) {
      Box& box = BoxOf(warp_ / 2 * 2 + half, column);
      const uint4& row = box.at(lane / 16 * 8 + lane % 8, warp_ % 2 * 2 + lane / 8 % 2);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       SharedAddress(&row)),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    } else {
      const uint4& row = BoxOf(warp_, column).at(lane % 16, 2 * half + lane / 16);
      StoreMatrices(SharedAddress(&row), pairs[0], pairs[1], pairs[2], pairs[3]);
    }
  }

  // Writes the part of a box that lies in the tile. The box starts at this token and output of it.
  __device__ __forceinline__ void CopyPart(Box& box, const OutputTile& tile, int token,
                                           int output) const {
    const int chunk = cuda::LaneIndex() % 4;
#pragma unroll
    for (int i = 0; i < (WeightIsTall ? 1 : 2); ++i) {
      const int row = cuda::RowOf(i);
      const int64_t at =
          int64_t{tile.first_token + token + row} * arguments_.outputs + tile.first_output + output;
      if (token + row < tile.tokens && output + 8 * chunk < tile.outputs) {
        static_cast<uint4*>(arguments_.y)[(at >> 3) + chunk] = box.at(row, chunk);
      }
    }
  }

  const cuda::ProjectionArguments& arguments_;
  const CUtensorMap& y_;
  Box* const boxes_;
  const int warp_;
};

}  // namespace attnd::hopper
