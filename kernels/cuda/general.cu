// A block of four warps takes 64 rows against 64 keys a step. Any head size fits the same three
// tiles: Q and K pass through them 256 bytes of a row at a time, and a V wider than that is done in
// slices, each of which computes the scores again. Several blocks share a multiprocessor, so that
// one computes while another loads.
#include <algorithm>

#include "kernels/cuda/general.h"
#include "kernels/cuda/mma.cuh"

namespace attnd::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 2;

struct SharedMemory {
  Tile queries;
  Tile keys;
  Tile values;
  uint32_t next_item;
};

// Starts to copy the first `bytes` of `rows` rows, and zeroes the rest of what a product reads.
// `row_start(r)` points to row r. Rows that are not 16-byte aligned are copied two bytes at a time.
template <typename RowStart>
__device__ __forceinline__ void LoadTile(Tile& tile, int rows, int bytes, RowStart row_start) {
  constexpr int kPieces = Tile::kBytes / 16;
  const int offset = threadIdx.x % kPieces * 16;
  if (offset >= RoundUp(bytes, kStepBytes)) return;
  const int size = Clamp(bytes - offset, 0, 16);
  for (int row = threadIdx.x / kPieces; row < Tile::kRows; row += kThreads / kPieces) {
    char* to = &tile.rows[row][offset];
    if (row >= rows || size == 0) {
      *reinterpret_cast<uint4*>(to) = {};
      continue;
    }
    const char* from = reinterpret_cast<const char*>(row_start(row)) + offset;
    if (size == 16 && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(SharedAddress(to)), "l"(from)
                   : "memory");
    } else {
      for (int i = 0; i < 8; ++i) {
        reinterpret_cast<uint16_t*>(to)[i] =
            2 * i < size ? reinterpret_cast<const uint16_t*>(from)[i] : 0;
      }
    }
  }
}

__device__ __forceinline__ void AwaitTiles() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// One of a thread's two rows. Rows past the item's end repeat its last one and are not stored.
struct Row {
  __device__ Row(const Arguments& arguments, const Sequence& sequence, const WorkItem& item,
                 int index)
      : stored(index < item.rows()),
        query(item.QueryOf(min(index, item.rows() - 1))),
        head(item.HeadOf(min(index, item.rows() - 1))),
        keys(arguments.visibility.KeysOf(sequence, query).Within(item.keys)),
        origin(AlibiOriginOf(sequence, query, keys)),
        slope(arguments.alibi_slopes ? arguments.alibi_slopes[head] : 0) {}

  // Turns this row of `scores` into weights, and returns the factor by which earlier ones decay.
  __device__ __forceinline__ float Absorb(Scores& scores, int row) {
    const float new_max = fmaxf(max, scores.RowMax(row));
    const float reference = new_max == kNoScore ? 0 : new_max;
    const float decay = Exp2((max - reference) * kLog2E);
    float tile_sum = 0;
#pragma unroll
    for (int slot = 0; slot < Scores::kSlots; ++slot) {
      scores.at(row, slot) = Exp2((scores.at(row, slot) - reference) * kLog2E);
      tile_sum += scores.at(row, slot);
    }
    max = new_max;
    sum = fmaf(sum, decay, tile_sum);
    return decay;
  }

  bool stored;
  int32_t query;
  int32_t head;
  KeyRange keys;
  AlibiOrigin origin;
  float slope;
  float max = kNoScore;
  float sum = 0;  // Of this thread's slots.
};

// Computes one slice of the output columns of one item.
template <typename T>
class Slice {
 public:
  static constexpr int kWidth = Tile::kBytes / sizeof(T);

  __device__ Slice(const Arguments& arguments, SharedMemory& shared, const WorkItem& item,
                   int first_column)
      : arguments_(arguments),
        shared_(shared),
        item_(item),
        sequence_(arguments.sequences[item.sequence]),
        first_row_(threadIdx.x / 32 * 16),
        first_column_(first_column),
        rows_{Row(arguments, sequence_, item, first_row_ + RowOf(0)),
              Row(arguments, sequence_, item, first_row_ + RowOf(1))} {}

  __device__ __forceinline__ void Run() {
    Output<T> output = {};
    for (int32_t key = item_.keys.begin; key < item_.keys.end; key += Tile::kRows) {
      Scores scores = Dot(key);
      if (first_row_ >= item_.rows()) continue;
      float decay[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        Modify(scores, row, key);
        decay[row] = rows_[row].Absorb(scores, row);
      }
      AddValues<T>(output, decay, scores, shared_.values,
                   BytesFrom(first_column_, arguments_.value_dim));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) Store(output, row);
  }

 private:
  static __device__ int BytesFrom(int column, int dim) {
    return min(kWidth, dim - column) * static_cast<int>(sizeof(T));
  }

  __device__ int64_t QueryVector(int32_t query, int32_t head) const {
    return int64_t{sequence_.query_row + query} * arguments_.q_heads + head;
  }

  // Loads `dim`-wide vectors of K or V that lie `stride` apart.
  __device__ __forceinline__ void LoadKeys(Tile& tile, const void* tensor, int32_t key, int column,
                                           int dim, int stride) const {
    const int64_t vector = int64_t{sequence_.key_row + key} * arguments_.kv_heads + item_.kv_head;
    const T* first = static_cast<const T*>(tensor) + vector * stride + column;
    const int64_t pitch = int64_t{arguments_.kv_heads} * stride;
    LoadTile(tile, item_.keys.end - key, BytesFrom(column, dim),
             [&](int row) { return first + row * pitch; });
  }

  // Returns q.k for the tile at `key`, and leaves the tile's values in shared memory.
  __device__ __forceinline__ Scores Dot(int32_t key) const {
    const int dim = arguments_.key_dim;
    Scores scores = {};
    for (int column = 0; column < dim; column += kWidth) {
      __syncthreads();
      if (dim > kWidth || key == item_.keys.begin) {
        LoadTile(shared_.queries, item_.rows(), BytesFrom(column, dim), [&](int row) {
          return static_cast<const T*>(arguments_.q) +
                 QueryVector(item_.QueryOf(row), item_.HeadOf(row)) * dim + column;
        });
      }
      LoadKeys(shared_.keys, arguments_.k, key, column, dim, dim);
      if (column == 0) {
        LoadKeys(shared_.values, arguments_.v, key, first_column_, arguments_.value_dim,
                 arguments_.value_stride);
      }
      AwaitTiles();
      if (first_row_ < item_.rows()) {
        AddScores<T>(scores, shared_.queries, first_row_, shared_.keys, BytesFrom(column, dim));
      }
    }
    return scores;
  }

  __device__ __forceinline__ void Modify(Scores& scores, int index, int32_t key) const {
    const Row& row = rows_[index];
#pragma unroll
    for (int slot = 0; slot < Scores::kSlots; ++slot) scores.at(index, slot) *= arguments_.scale;
    if (arguments_.softcap != 0 || arguments_.alibi_slopes) {
#pragma unroll
      for (int slot = 0; slot < Scores::kSlots; ++slot) {
        const auto distance = static_cast<float>(abs(key + ColumnOf(slot) - row.origin.key));
        scores.at(index, slot) = ModifyScore(scores.at(index, slot), arguments_.softcap, row.slope,
                                             distance, [](float x) { return tanhf(x); });
      }
    }
    if (key < row.keys.begin || key + Tile::kRows > min(row.keys.end, FirstMaskedKey(sequence_))) {
      scores.Hide(index, key, row.keys, sequence_, arguments_.masks, row.query);
    }
  }

  __device__ __forceinline__ void Store(Output<T>& output, int index) const {
    const Row& row = rows_[index];
    const RowResult result = FinishRow(row.max - row.slope * row.origin.gap, QuadSum(row.sum),
                                       arguments_.sinks ? arguments_.sinks[row.head] : kNoScore);
    if (!row.stored) return;
    const int64_t vector = QueryVector(row.query, row.head);
    if (first_column_ == 0 && LaneIndex() % 4 == 0) arguments_.lse[vector] = result.lse;
    T* out = static_cast<T*>(arguments_.out) + vector * arguments_.value_dim;
#pragma unroll
    for (int slot = 0; slot < Output<T>::kSlots; ++slot) {
      const int column = first_column_ + ColumnOf(slot);
      if (column < arguments_.value_dim) out[column] = T(output.at(index, slot) * result.factor);
    }
  }

  const Arguments& arguments_;
  SharedMemory& shared_;
  const WorkItem& item_;
  const Sequence sequence_;
  const int first_row_;  // Of this warp.
  const int first_column_;
  Row rows_[2];
};

template <typename T>
__global__ __launch_bounds__(kThreads, kBlocksPerMultiprocessor) void GeneralAttention(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<SharedMemory*>(memory);
  for (uint32_t index = blockIdx.x; index < arguments.item_count; index = shared.next_item) {
    const WorkItem item = arguments.items[index];
    for (int column = 0; column < arguments.value_dim; column += Slice<T>::kWidth) {
      Slice<T>(arguments, shared, item, column).Run();
    }
    __syncthreads();
    if (threadIdx.x == 0) shared.next_item = gridDim.x + atomicAdd(arguments.tickets, 1);
    __syncthreads();
  }
}

cudaError_t Launch(const Problem& problem, const Arguments& arguments, int multiprocessors,
                   cudaStream_t stream) {
  auto* kernel = problem.dtype == DType::kF32   ? GeneralAttention<float>
                 : problem.dtype == DType::kF16 ? GeneralAttention<__half>
                                                : GeneralAttention<__nv_bfloat16>;
  const cudaError_t error = cudaFuncSetAttribute(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(SharedMemory));
  if (error != cudaSuccess) return error;
  const uint32_t blocks =
      std::min<uint32_t>(arguments.item_count, multiprocessors * kBlocksPerMultiprocessor);
  kernel<<<blocks, kThreads, sizeof(SharedMemory), stream>>>(arguments);
  return cudaGetLastError();
}

}  // namespace

KernelSpec GeneralKernel() {
  return {.name = "cuda-mma",
          .runs_on = [](const cudaDeviceProp& device) { return device.major >= 8; },
          .supports = [](const Problem&) { return true; },
          .tiling =
              [](const Problem&) {
                return Tiling{.rows = Tile::kRows,
                              .keys = Tile::kRows,
                              .row_step = Tile::kRows,
                              .fold_heads = true};
              },
          .launch = Launch};
}

}  // namespace attnd::cuda
