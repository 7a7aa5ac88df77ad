// A block of four warps takes 64 rows against 64 keys a step. Any head size fits the same three
// tiles: Q and K pass through them 256 bytes of a row at a time, and a V wider than that is done in
// slices, each of which computes the scores again. Several blocks share a multiprocessor, so that
// one computes while another loads.
#include "kernels/gpu/kernels/places.h"
#include "kernels/nvidia/ampere/general.h"
#include "kernels/nvidia/ampere/general_products.cuh"
#include "kernels/nvidia/common/partials.cuh"
#include "kernels/nvidia/common/ptx/quantized.cuh"
#include "kernels/nvidia/common/tickets.cuh"
#include "kernels/nvidia/common/token_scales.cuh"

namespace attnd::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 2;

struct SharedMemory {
  Tile queries;
  Tile keys;
  Tile values;
  int64_t vectors[Tile::kRows];  // Where the keys of the tile lie.
  // Those of the columns in `keys` and `values`, if the pages hold scales.
  float key_scales[Tile::kRows];
  float value_scales[Tile::kRows];
  uint32_t ticket;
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

// The same for `count` stored elements of each row. T holds each widen(element) exactly.
template <typename T, typename RowStart, typename Widen>
__device__ __forceinline__ void WidenTile(Tile& tile, int rows, int count, RowStart row_start,
                                          Widen widen) {
  constexpr int kPieces = Tile::kBytes / 16;
  constexpr int kElements = 16 / sizeof(T);
  const int first = threadIdx.x % kPieces * kElements;
  if (first >= RoundUp<int>(count, kStepBytes / sizeof(T))) return;
  using Stored = std::remove_cvref_t<decltype(*row_start(0))>;
  struct alignas(kElements * sizeof(Stored)) Run {
    Stored elements[kElements];
  };
#pragma unroll 2
  for (int row = threadIdx.x / kPieces; row < Tile::kRows; row += kThreads / kPieces) {
    const Stored* from = row_start(row) + first;
    const int present = row < rows ? count - first : 0;
    Run run;
    if (present >= kElements && reinterpret_cast<uintptr_t>(from) % sizeof(Run) == 0) {
      run = *reinterpret_cast<const Run*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kElements; ++i) run.elements[i] = i < present ? from[i] : 0;
    }
    alignas(16) T piece[kElements];
#pragma unroll
    for (int i = 0; i < kElements; ++i) piece[i] = T(widen(run.elements[i]));
    *reinterpret_cast<uint4*>(&tile.rows[row][first * sizeof(T)]) =
        *reinterpret_cast<uint4*>(piece);
  }
}

__device__ __forceinline__ void AwaitTiles() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Computes one slice of the output columns of one item.
template <typename T>
class Slice {
 public:
  static constexpr int kWidth = Tile::kBytes / sizeof(T);

  __device__ Slice(const Arguments& arguments, SharedMemory& shared, const WorkItem& item,
                   const Sequence& sequence, int first_column)
      : arguments_(arguments),
        shared_(shared),
        item_(item),
        sequence_(sequence),
        first_row_(threadIdx.x / 32 * 16),
        first_column_(first_column),
        scale_(ScaleOf(arguments, item)),
        rows_{Row(arguments, sequence_, item, first_row_ + RowOf(0)),
              Row(arguments, sequence_, item, first_row_ + RowOf(1))} {}

  __device__ __forceinline__ void Run() {
    Output<T> output = {};
    for (int32_t place = item_.keys.begin; place < item_.keys.end; place += Tile::kRows) {
      Scores scores = Dot(place);
      if (first_row_ >= item_.rows()) continue;
      float decay[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scores.Scale(row, scale_);
        rows_[row].template Modify<std::is_same_v<T, float>>(arguments_, sequence_, item_, scores,
                                                             row, place);
        decay[row] = rows_[row].Absorb(scores, row);
        if (pages_have_scales()) {
          decay[row] = units_[row].Absorb(scores, row, shared_.value_scales, decay[row]);
        }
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

  __device__ __forceinline__ bool pages_have_scales() const {
    return arguments_.scaling != Scaling::kFixed;
  }

  // Loads the slice at `column` of the first `rows` vectors of K or V. It lies within one group of
  // a record.
  template <bool IsKey>
  __device__ __forceinline__ void LoadKeys(int rows, int column) const {
    static_assert(MlaRecord::kGroup % kWidth == 0);
    const CacheLayer& cache = arguments_.caches[sequence_.cache];
    Tile& tile = IsKey ? shared_.keys : shared_.values;
    const void* tensor = IsKey ? cache.k : cache.v;
    const int dim = IsKey ? arguments_.key_dim : arguments_.value_dim;
    const bool in_records = arguments_.scaling == Scaling::kMlaRecord;
    const int stride = in_records ? sizeof(MlaRecord) : (IsKey ? dim : arguments_.value_stride);
    const auto first = [&](int row) { return shared_.vectors[row] * stride + column; };
    if (arguments_.kv_dtype == arguments_.dtype) {
      return LoadTile(tile, rows, BytesFrom(column, dim),
                      [&](int row) { return static_cast<const T*>(tensor) + first(row); });
    }
    if (const int row = threadIdx.x; pages_have_scales() && row < Tile::kRows) {
      (IsKey ? shared_.key_scales : shared_.value_scales)[row] =
          row < rows ? gpu::ScaleAt(arguments_.scaling, cache, IsKey, shared_.vectors[row], column)
                     : 0;
    }
    if (IsKey && in_records && column == MlaRecord::kLatent) {
      return WidenTile<T>(
          tile, rows, MlaRecord::kRotary,
          [&](int row) { return gpu::RecordAt(cache, shared_.vectors[row]).rotary; },
          [](uint16_t stored) { return gpu::WidenRotary(stored); });
    }
    WidenTile<T>(
        tile, rows, min(kWidth, dim - column),
        [&](int row) { return static_cast<const uint8_t*>(tensor) + first(row); },
        [&](uint8_t code) { return Dequantize(arguments_.kv_dtype, code); });
  }

  // Adds the products of the slice in shared memory, whose rows have `bytes`.
  __device__ __forceinline__ void AddSlice(Scores& scores, int bytes) const {
    if (!pages_have_scales()) {
      return AddScores<T>(scores, shared_.queries, first_row_, shared_.keys, bytes);
    }
    Scores slice = {};
    AddScores<T>(slice, shared_.queries, first_row_, shared_.keys, bytes);
#pragma unroll
    for (int row = 0; row < 2; ++row) ScaleColumns(slice, row, shared_.key_scales);
#pragma unroll
    for (int i = 0; i < 2 * Scores::kSlots; ++i) scores.values[i] += slice.values[i];
  }

  // Returns q.k for the tile at `place`, and leaves the tile's values in shared memory.
  __device__ __forceinline__ Scores Dot(int32_t place) const {
    const int dim = arguments_.key_dim;
    const int rows = item_.keys.end - place;
    if (threadIdx.x < Tile::kRows) {
      const int32_t key = gpu::KeyAt(arguments_, sequence_, item_, place + threadIdx.x);
      shared_.vectors[threadIdx.x] = arguments_.layout.VectorOf(sequence_, key, item_.kv_head);
    }
    Scores scores = {};
    for (int column = 0; column < dim; column += kWidth) {
      __syncthreads();
      if (dim > kWidth || place == item_.keys.begin) {
        LoadTile(shared_.queries, item_.rows(), BytesFrom(column, dim), [&](int row) {
          return static_cast<const T*>(arguments_.q) +
                 QueryVectorOf(arguments_, sequence_, item_, row) * dim + column;
        });
      }
      LoadKeys<true>(rows, column);
      if (column == 0) LoadKeys<false>(rows, first_column_);
      AwaitTiles();
      if (first_row_ < item_.rows()) AddSlice(scores, BytesFrom(column, dim));
    }
    return scores;
  }

  __device__ __forceinline__ void Store(Output<T>& output, int index) const {
    const Row& row = rows_[index];
    const int in_item = first_row_ + RowOf(index);
    const float2 state = {row.max, QuadSum(row.sum)};
    if (in_item >= item_.rows()) return;
    const bool leads = first_column_ == 0 && LaneIndex() % 4 == 0;
    if (item_.splits > 1) {
      const int64_t partial_row = PartialRowOf(arguments_, item_, item_.split, in_item);
      if (leads) arguments_.partials.states[partial_row] = state;
      return StoreColumns(arguments_.partials.outputs + partial_row * PartialPitch(arguments_),
                          output, index, units_[index].value());
    }
    const RowResult result = row.Finish(arguments_, item_, state);
    const int64_t vector = row.Vector(arguments_, sequence_);
    if (leads) arguments_.lse[vector] = result.lse;
    StoreColumns(static_cast<T*>(arguments_.out) + vector * arguments_.value_dim, output, index,
                 result.factor * units_[index].value());
  }

  template <typename Element>
  __device__ __forceinline__ void StoreColumns(Element* to, Output<T>& output, int index,
                                               float factor) const {
#pragma unroll
    for (int slot = 0; slot < Output<T>::kSlots; ++slot) {
      const int column = first_column_ + ColumnOf(slot);
      if (column < arguments_.value_dim) to[column] = Element(output.at(index, slot) * factor);
    }
  }

  const Arguments& arguments_;
  SharedMemory& shared_;
  const WorkItem& item_;
  const Sequence& sequence_;
  const int first_row_;  // This warp's first row.
  const int first_column_;
  const float scale_;
  Row rows_[2];
  OutputUnit units_[2];
};

template <typename T>
__global__ __launch_bounds__(kThreads, kBlocksPerMultiprocessor) void GeneralAttention(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<SharedMemory*>(memory);
  for (uint32_t steps = 0;;) {
    if (threadIdx.x == 0) {
      shared.ticket = steps == 0 ? FirstTicket(arguments) : NextTicket(arguments, steps);
    }
    __syncthreads();
    if (shared.ticket >= arguments.item_count) return;
    WorkItem item = arguments.items[shared.ticket];
    Sequence sequence = arguments.sequences[item.sequence];
    steps += StepsOf(item, Tile::kRows);  // As the host counted them, before a list narrows them.
    gpu::NarrowToList(arguments, item, sequence);
    for (int column = 0; column < arguments.value_dim; column += Slice<T>::kWidth) {
      Slice<T>(arguments, shared, item, sequence, column).Run();
    }
    __syncthreads();
  }
}

template <typename T>
cudaError_t LaunchType(const Arguments& arguments, uint32_t blocks, cudaStream_t stream) {
  const cudaError_t error = AllowSharedMemory<GeneralAttention<T>>(sizeof(SharedMemory));
  if (error != cudaSuccess) return error;
  GeneralAttention<T><<<blocks, kThreads, sizeof(SharedMemory), stream>>>(arguments);
  return cudaGetLastError();
}

cudaError_t Launch(const Problem& problem, const Arguments& arguments, uint32_t blocks,
                   cudaStream_t stream) {
  const auto launch = problem.dtype == DType::kF32   ? LaunchType<float>
                      : problem.dtype == DType::kF16 ? LaunchType<__half>
                                                     : LaunchType<__nv_bfloat16>;
  return launch(arguments, blocks, stream);
}

}  // namespace

KernelSpec GeneralKernel() {
  return {.name = "cuda-mma",
          .slice_steps = 160,
          .runs_on = IsAmpereOrLater,
          .takes = {.lists = true, .bias = true, .token_scales = true, .mla_records = true},
          .supports = [](const Problem&) { return true; },
          .tiling =
              [](const Problem&) {
                return Tiling{.rows = Tile::kRows,
                              .keys = Tile::kRows,
                              .row_step = Tile::kRows,
                              .fold_heads = true,
                              .split_keys = 256,
                              .items_per_worker = kBlocksPerMultiprocessor};
              },
          // cuda-decode overlaps its loads with its products, so it gets all that fits its tile.
          .crossover =
              [](const Problem& problem) {
                return Crossover{std::max(Tile::kRows / problem.group_size(), kMaxDecodeQueries)};
              },
          .launch = Launch};
}

}  // namespace attnd::cuda
