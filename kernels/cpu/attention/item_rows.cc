#include "kernels/cpu/attention/item_rows.h"

#include <algorithm>
#include <array>

#include "kernels/api/elements.h"
#include "kernels/api/rules/softmax.h"
#include "kernels/cpu/attention/head_pages.h"
#include "kernels/cpu/simd/prefetch.h"

namespace attnd::cpu {

ItemRows::ItemRows(const MicroKernels& micro, const Problem& problem, const Tensors& tensors,
                   const WorkItem& item)
    : micro_(micro),
      problem_(problem),
      tensors_(tensors),
      item_(item),
      sequence_(problem.sequences[item.sequence]),
      visibility_(problem.rules),
      score_scale_(problem.scale * (problem.quantized ? problem.key_scales[item.kv_head] : 1)) {}

int64_t ItemRows::QueryVector(int32_t row) const {
  return int64_t{sequence_.query_row + item_.QueryOf(row)} * problem_.q_heads + item_.HeadOf(row);
}

ATTND_SHARED void ItemRows::PrefetchAfter(int32_t row, const void* tensor, int32_t dim) const {
  if (row + kRowsAhead >= item_.rows()) return;
  const int64_t bytes = int64_t{dim} * SizeOf(problem_.dtype);
  PrefetchRow(static_cast<const char*>(tensor) + QueryVector(row + kRowsAhead) * bytes, bytes);
}

float ItemRows::SlopeOf(int32_t row) const {
  return problem_.alibi_slopes.empty() ? 0 : problem_.alibi_slopes[item_.HeadOf(row)];
}

void ItemRows::Locate(KeyRange keys, const char** k, const char** v) const {
  const bool paged = problem_.paged();
  const HeadPages pages =
      paged ? HeadPagesOf(problem_, tensors_, sequence_.cache, item_.kv_head)
            : HeadPages{.layout = {.kv_heads = problem_.kv_heads}, .head = item_.kv_head};
  const char* k_base = paged ? pages.k : static_cast<const char*>(tensors_.k);
  const char* v_base = paged ? pages.v : static_cast<const char*>(tensors_.v);
  const int64_t k_bytes = int64_t{problem_.key_dim} * SizeOf(problem_.kv_dtype());
  const int64_t v_bytes = int64_t{problem_.value_stride()} * SizeOf(problem_.kv_dtype());
  const int64_t step = paged ? 1 : problem_.kv_heads;
  // Keys lie evenly spaced up to the end of their page.
  for (int32_t key = keys.begin; key < keys.end;) {
    int32_t run = keys.end - key;
    if (paged) run = std::min(run, problem_.page_size - key % problem_.page_size);
    int64_t vector = pages.layout.VectorOf(sequence_, key, pages.head);
    for (int32_t i = 0; i < run; ++i, vector += step) {
      *k++ = k_base + vector * k_bytes;
      *v++ = v_base + vector * v_bytes;
    }
    key += run;
  }
}

RowsAhead ItemRows::ShareOf(const RowPanel& rows, RowsAhead all) const {
  const int32_t first = all.count * rows.first / item_.rows();
  const int32_t end = all.count * (rows.first + rows.count) / item_.rows();
  return {all.rows + first, end - first, all.bytes};
}

void ItemRows::WidenQuery(int32_t row, float* to) const {
  const int dim = problem_.key_dim;
  PrefetchAfter(row, tensors_.q, dim);
  micro_.widen(problem_.dtype, ElementAt(problem_.dtype, tensors_.q, QueryVector(row) * dim), dim,
               to);
}

void ItemRows::Begin(RowPanel& rows) const {
  const Panel& panel = rows.panel;
  for (int32_t column = 0; column < rows.width; ++column) {
    const int32_t row = rows.first + std::min(column, rows.count - 1);
    const KeyRange all = visibility_.KeysOf(sequence_, item_.QueryOf(row));
    const KeyRange keys = all.Within(item_.keys);
    const int32_t origin = AlibiOriginOf(sequence_, item_.QueryOf(row), all).key;
    for (int32_t key = 0; key < panel.line_keys; ++key) {
      const int32_t lane = key * rows.width + column;
      panel.key_begin[lane] = keys.begin - key;
      panel.key_end[lane] = keys.end - key;
      panel.alibi_origin[lane] = origin - key;
      panel.slope[lane] = SlopeOf(row);
      panel.max[lane] = kNoScore;
      panel.sum[lane] = 0;
    }
  }
  rows.any = {panel.key_begin[0], panel.key_end[rows.width - 1]};
  rows.interior = {panel.key_begin[rows.width - 1], panel.key_end[0]};
}

void ItemRows::ToProbabilities(const RowPanel& rows, KeyRange keys) const {
  const Panel& panel = rows.panel;
  const int lines = CeilDiv(keys.size(), panel.line_keys);
  if (problem_.softcap || !problem_.alibi_slopes.empty()) {
    micro_.modify(panel, keys.begin, lines, problem_.softcap.value_or(0));
  }
  if (keys.begin < rows.interior.begin ||
      keys.begin + lines * panel.line_keys > rows.interior.end) {
    micro_.hide(panel, keys.begin, lines);
  }
  ApplyMask(rows, keys, panel.scores, rows.width, 1);
  micro_.softmax(panel, lines);
}

void ItemRows::ApplyMask(const RowPanel& rows, KeyRange keys, float* scores, int64_t key_pitch,
                         int64_t row_pitch) const {
  const int32_t first = std::max(keys.begin, FirstMaskedKey(sequence_));
  if (first >= keys.end) return;
  for (int32_t column = 0; column < rows.count; ++column) {
    const int32_t query = item_.QueryOf(rows.first + column);
    for (int32_t key = first; key < keys.end; ++key) {
      if (MaskHides(sequence_, tensors_.masks, query, key)) {
        scores[(key - keys.begin) * key_pitch + column * row_pitch] = kNoScore;
      }
    }
  }
}

void ItemRows::Finish(int32_t row, const RowState& state) const {
  const int32_t query = item_.QueryOf(row);
  const AlibiOrigin origin = AlibiOriginOf(sequence_, query, visibility_.KeysOf(sequence_, query));
  const RowResult result =
      FinishRow(state.max - SlopeOf(row) * origin.gap, state.sum,
                problem_.sinks.empty() ? kNoScore : problem_.sinks[item_.HeadOf(row)]);
  const int64_t vector = QueryVector(row);
  if (tensors_.lse != nullptr) tensors_.lse[vector] = result.lse;
  const float scale = problem_.quantized ? problem_.value_scales[item_.kv_head] : 1;
  const int dim = problem_.value_dim;
  const DType type = problem_.dtype;
  PrefetchAfter(row, tensors_.out, dim);
  std::array<float, kMaxHeadDim> out;
  for (int d = 0; d < dim; ++d) out[d] = state.output[d] * result.factor * scale;
  micro_.narrow(type, out.data(), dim, ElementAt(type, tensors_.out, vector * dim));
}

}  // namespace attnd::cpu
