// Attention in CUDA Tile C++. The compiler chooses each GPU's warps, layouts and pipeline. It keeps
// a copied struct, or what a lambda captures, in memory, so the kernel has neither.
#include <cfloat>
#include <cmath>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_tile.h>

#include "kernels/gpu/kernels/domains.h"
#include "kernels/nvidia/blackwell/task.h"

namespace attnd::blackwell {
namespace {

namespace ct = ::cuda::tiles;

template <typename T, int Rows, int Columns>
using Tile = ct::tile<T, ct::shape<Rows, Columns>>;

constexpr float kLog2E = 1.442695041F;

// Cuts a matrix into tiles. What lies outside it reads as 0 and is never written, so a tile's tail
// meets neither another sequence nor another head.
template <int Rows, int Columns, typename T>
__tile__ auto TilesOf(T* matrix, int64_t rows, int64_t columns, int64_t stride) {
  const ct::extents<int64_t, ct::dynamic_extent, ct::dynamic_extent> size(
      rows, ct::assume_divisible<8>(columns));
  const ct::strides<int64_t, ct::dynamic_stride, 1> strides(ct::assume_divisible<8>(stride));
  return ct::partition_view(
      ct::tensor_span(ct::assume_aligned<16>(matrix), ct::layout_strided_mapping(size, strides)),
      ct::shape<Rows, Columns>());
}

// An atomic is done once for the block. Warps that each loaded the count could disagree.
__tile__ bool IsCancelled(uint32_t* tickets) {
  return ct::atomic_or(tickets, 0U, ct::memory_order_relaxed_t(), ct::thread_scope_device_t()) >=
         gpu::kCancelled;
}

template <typename Row, typename Key, typename Visible>
__tile__ Visible ApplyMask(const Task& task, Row row, Key key, Visible visible) {
  const auto entries = task.mask + (ct::element_cast<int64_t>(row) * task.mask_stride + key);
  const auto under_mask = visible & (key >= task.first_masked_key);
  return visible & (ct::load_masked(entries, under_mask, uint8_t{1}) != uint8_t{0});
}

// One tile of a task's rows against all its keys.
template <typename T, int Dim, int Rows, int Keys, bool Tma, Form F>
__tile__ void Attend(const Task& task, int row_tile, int heads, int key_dim, int value_dim) {
  using Column = Tile<float, Rows, 1>;
  using Scores = Tile<float, Rows, Keys>;
  constexpr bool kFast = F != Form::kExact;
  constexpr std::conditional_t<kFast, ct::round_subnormals_to_zero_t, ct::preserve_subnormals_t>
      kSubnormals;
  constexpr std::conditional_t<kFast, ct::round_approximate_t, ct::round_ties_to_even_t> kDivision;
  constexpr ct::integral_constant<1> kAlongRow;

  Tile<T, Rows, Dim> queries;
  [[cutile::hint(0, allow_tma = Tma)]] queries =
      TilesOf<Rows, Dim>(static_cast<const T*>(task.q), task.rows, key_dim, heads * key_dim)
          .load_masked(row_tile, 0);
  const int stored = ct::max(task.keys, 1);  // A descriptor cannot be empty.
  const auto keys =
      TilesOf<Keys, Dim>(static_cast<const T*>(task.k), stored, key_dim, task.key_stride);
  const auto values =
      TilesOf<Keys, Dim>(static_cast<const T*>(task.v), stored, value_dim, task.value_stride);
  const auto row = ct::iota<Tile<int, Rows, 1>>() + row_tile * Rows;
  const auto begin = ct::load(task.begins + row);
  const auto end = ct::load(task.ends + row);
  const int first_inner = (task.common_begin + Keys - 1) / Keys;
  const int end_inner = task.common_end / Keys;
  const float scale_log2 = task.scale * kLog2E;

  auto top = ct::full<Column>(-FLT_MAX);  // Finite, so that a row with no key yet makes no NaN.
  auto sum = ct::zeros<Column>();
  auto output = ct::zeros<Tile<float, Rows, Dim>>();
  for (const int tile : ct::irange(0, (task.keys + Keys - 1) / Keys)) {
    Scores scores = ct::mma(queries, ct::transpose(keys.load_masked(tile, 0)), ct::zeros<Scores>());
    if (F == Form::kMasked || tile < first_inner || tile >= end_inner) {
      const auto key = ct::iota<Tile<int, 1, Keys>>() + tile * Keys;
      auto visible = (key >= begin) & (key < end);
      if constexpr (F == Form::kMasked) visible = ApplyMask(task, row, key, visible);
      scores = ct::select(visible, scores, ct::full<Scores>(-INFINITY));
    }
    // The maximum is subtracted before the scale is applied. One fused step would overflow at huge
    // scores.
    const Column new_top = ct::max(top, ct::reduce_max(scores, kAlongRow));
    const Scores probabilities = ct::exp2((scores - new_top) * scale_log2, kSubnormals);
    const Column decay = ct::exp2((top - new_top) * scale_log2, kSubnormals);
    top = new_top;
    sum = sum * decay + ct::sum(probabilities, kAlongRow);
    output =
        ct::mma(ct::element_cast<T>(probabilities), values.load_masked(tile, 0), output * decay);
  }

  // The same as FinishRow, for a column of rows.
  const auto blind = sum == 0.0F;
  const Column reference = top * task.scale;
  const Column highest = ct::max(reference, task.sink);
  const Column share = ct::exp(reference - highest);
  const Column total = sum * share + ct::exp(task.sink - highest);
  const Column factor = ct::div(share, total, kDivision, kSubnormals) * task.value_scale;
  const Column lse = ct::select(blind, ct::full<Column>(task.sink), highest + ct::log(total));
  output = output * ct::select(blind, ct::zeros<Column>(), factor);
  [[cutile::hint(0, allow_tma = Tma)]] TilesOf<Rows, Dim>(static_cast<T*>(task.out), task.rows,
                                                          value_dim, heads * value_dim)
      .store_masked(ct::element_cast<T>(output), row_tile, 0);
  ct::store_masked(task.lse + ct::element_cast<int64_t>(row) * heads, lse, row < task.rows);
}

using F16 = __half;
using BF16 = __nv_bfloat16;

}  // namespace

// cmake/tile.cmake compiles this once for each set of the TILE_ macros. Block (x, y) takes tile y
// of task x's rows.
extern "C" [[cutile::hint(0, TILE_HINT)]] __tile_global__ void attend(
    const Task* __restrict__ tasks, uint32_t* tickets, int heads, int key_dim, int value_dim) {
  constexpr bool kMasked = Form::TILE_FORM == Form::kMasked;
  const Task& task = tasks[ct::bid().x];
  if (IsCancelled(tickets) | ((task.mask_stride != 0) != kMasked)) return;
  Attend<TILE_TYPE, TILE_DIM, TILE_ROWS, TILE_KEYS, TILE_TMA, Form::TILE_FORM>(
      task, kMasked ? ct::bid().y : 0, heads, key_dim, value_dim);
}

}  // namespace attnd::blackwell
