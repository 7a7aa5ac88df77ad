#include "kernels/cpu/tiled_attention.h"

#include <algorithm>
#include <array>
#include <span>

#include "kernels/api/elements.h"
#include "kernels/api/paging.h"
#include "kernels/api/softmax.h"

namespace attnd::cpu {
namespace {

constexpr int64_t kLineFloats = 16;

// An odd number of cache lines, so that a column's rows fall into different sets of the cache.
int64_t PitchFor(int64_t dim) { return (CeilDiv(dim, kLineFloats) | 1) * kLineFloats; }

}  // namespace

TiledAttention::TiledAttention(const MicroKernels& micro, const Problem& problem,
                               const Tensors& tensors, const Tiling& tiling,
                               std::vector<float>& scratch)
    : micro_(micro),
      problem_(problem),
      tensors_(tensors),
      visibility_(problem.rules),
      tile_keys_(tiling.keys),
      panel_rows_(micro.panel_vectors * micro.lanes),
      key_pitch_(PitchFor(problem.key_dim)),
      value_pitch_(PitchFor(problem.value_dim)),
      output_lines_(RoundUp(problem.value_dim, micro.strip)),
      panels_(CeilDiv(tiling.rows, panel_rows_)) {
  // The first pass only measures.
  size_t used = 0;
  float* base = nullptr;
  const auto take = [&](int64_t floats) {
    float* start = base == nullptr ? nullptr : base + used;
    used += RoundUp(floats, kLineFloats);
    return start;
  };
  const auto lay_out = [&] {
    used = 0;
    const int64_t tile_lines = tile_keys_ + micro.strip;
    keys_ = take(tile_lines * key_pitch_);
    values_ = take(tile_keys_ * value_pitch_);
    float* scores = take(tile_lines * panel_rows_);
    for (Rows& rows : panels_) {
      Panel& panel = rows.panel;
      panel.queries = take(int64_t{problem.key_dim} * panel_rows_);
      panel.scores = scores;
      panel.output = take(output_lines_ * panel_rows_);
      for (float** line : {&panel.max, &panel.sum, &panel.decay, &panel.slope}) {
        *line = take(panel_rows_);
      }
      for (int32_t** line : {&panel.alibi_origin, &panel.key_begin, &panel.key_end}) {
        *line = reinterpret_cast<int32_t*>(take(panel_rows_));
      }
    }
  };
  lay_out();
  if (scratch.size() < used + kLineFloats) scratch.resize(used + kLineFloats);
  void* start = scratch.data();
  size_t space = scratch.size() * sizeof(float);
  base = static_cast<float*>(
      std::align(kLineFloats * sizeof(float), used * sizeof(float), start, space));
  lay_out();
}

void TiledAttention::Run(const WorkItem& item, const std::stop_token& stop) {
  item_ = item;
  sequence_ = problem_.sequences[item.sequence];
  const std::span panels(panels_.data(), CeilDiv(item.rows(), panel_rows_));
  int32_t first = 0;
  for (Rows& rows : panels) {
    rows.first = first;
    rows.count = std::min(panel_rows_, item.rows() - first);
    first += rows.count;
    Begin(rows);
  }
  for (int32_t key = item.keys.begin; key < item.keys.end; key += tile_keys_) {
    if (stop.stop_requested()) return;
    const KeyRange tile{key, std::min(key + tile_keys_, item.keys.end)};
    LoadTile(tile);
    for (const Rows& rows : panels) Absorb(rows, tile);
  }
  for (const Rows& rows : panels) Finish(rows);
}

int64_t TiledAttention::QueryVector(int32_t row) const {
  return int64_t{sequence_.query_row + item_.QueryOf(row)} * problem_.q_heads + item_.HeadOf(row);
}

void TiledAttention::Begin(Rows& rows) {
  Panel& panel = rows.panel;
  panel.vectors = CeilDiv(rows.count, micro_.lanes);
  const int width = WidthOf(rows);
  const int dim = problem_.key_dim;
  std::array<float, kMaxHeadDim> query;
  for (int lane = 0; lane < width; ++lane) {
    const int32_t row = rows.first + std::min(lane, rows.count - 1);
    micro_.widen(problem_.dtype, ElementAt(problem_.dtype, tensors_.q, QueryVector(row) * dim), dim,
                 query.data());
    for (int d = 0; d < dim; ++d) panel.queries[d * width + lane] = query[d];

    const KeyRange keys = visibility_.KeysOf(sequence_, item_.QueryOf(row)).Within(item_.keys);
    panel.key_begin[lane] = keys.begin;
    panel.key_end[lane] = keys.end;
    panel.alibi_origin[lane] = AlibiOriginOf(sequence_, item_.QueryOf(row), keys).key;
    panel.slope[lane] =
        problem_.alibi_slopes.empty() ? 0 : problem_.alibi_slopes[item_.HeadOf(row)];
  }
  std::fill_n(panel.max, width, kNoScore);
  std::fill_n(panel.sum, width, 0.0F);
  std::fill_n(panel.output, output_lines_ * width, 0.0F);
  rows.any = {panel.key_begin[0], panel.key_end[width - 1]};
  rows.interior = {panel.key_begin[width - 1], panel.key_end[0]};
}

void TiledAttention::LoadTile(KeyRange tile) {
  const DType type = problem_.kv_dtype();
  const KeyLayout layout{tensors_.pages ? tensors_.pages->data() : nullptr, problem_.page_size,
                         problem_.kv_heads};
  const void* k = problem_.paged() ? tensors_.caches[sequence_.cache].k : tensors_.k;
  const void* v = problem_.paged() ? tensors_.caches[sequence_.cache].v : tensors_.v;
  for (int32_t i = 0; i < tile.size(); ++i) {
    const int64_t vector = layout.VectorOf(sequence_, tile.begin + i, item_.kv_head);
    micro_.widen(type, ElementAt(type, k, vector * problem_.key_dim), problem_.key_dim,
                 keys_ + i * key_pitch_);
    micro_.widen(type, ElementAt(type, v, vector * problem_.value_stride()), problem_.value_dim,
                 values_ + i * value_pitch_);
  }
}

void TiledAttention::Absorb(const Rows& rows, KeyRange tile) {
  const KeyRange keys = rows.any.Within(tile);
  const int count = keys.size();
  if (count == 0) return;
  const int32_t skipped = keys.begin - tile.begin;
  const Panel& panel = rows.panel;
  micro_.score(panel, {keys_ + skipped * key_pitch_, key_pitch_, count, problem_.key_dim},
               problem_.scale * (problem_.quantized ? problem_.key_scales[item_.kv_head] : 1));
  if (problem_.softcap || !problem_.alibi_slopes.empty()) {
    micro_.modify(panel, keys.begin, count, problem_.softcap.value_or(0));
  }
  if (keys.begin < rows.interior.begin || keys.end > rows.interior.end) {
    micro_.hide(panel, keys.begin, count);
  }
  if (keys.end > FirstMaskedKey(sequence_)) ApplyMask(rows, keys);
  micro_.softmax(panel, count);
  micro_.accumulate(panel,
                    {values_ + skipped * value_pitch_, value_pitch_, count, problem_.value_dim});
}

void TiledAttention::ApplyMask(const Rows& rows, KeyRange keys) {
  const int width = WidthOf(rows);
  for (int lane = 0; lane < rows.count; ++lane) {
    const int32_t query = item_.QueryOf(rows.first + lane);
    for (int32_t key = keys.begin; key < keys.end; ++key) {
      if (MaskHides(sequence_, tensors_.masks, query, key)) {
        rows.panel.scores[(key - keys.begin) * width + lane] = kNoScore;
      }
    }
  }
}

void TiledAttention::Finish(const Rows& rows) {
  const Panel& panel = rows.panel;
  const int width = WidthOf(rows);
  const int dim = problem_.value_dim;
  const DType type = problem_.dtype;
  for (int lane = 0; lane < rows.count; ++lane) {
    const int32_t row = rows.first + lane;
    const AlibiOrigin origin =
        AlibiOriginOf(sequence_, item_.QueryOf(row), {panel.key_begin[lane], panel.key_end[lane]});
    const RowResult result =
        FinishRow(panel.max[lane] - panel.slope[lane] * origin.gap, panel.sum[lane],
                  problem_.sinks.empty() ? kNoScore : problem_.sinks[item_.HeadOf(row)]);
    const int64_t vector = QueryVector(row);
    if (tensors_.lse != nullptr) tensors_.lse[vector] = result.lse;
    const float factor =
        result.factor * (problem_.quantized ? problem_.value_scales[item_.kv_head] : 1);
    for (int d = 0; d < dim; ++d) {
      StoreElement(type, tensors_.out, vector * dim + d, panel.output[d * width + lane] * factor);
    }
  }
}

}  // namespace attnd::cpu
