#include "kernels/cpu/attention/item_rows.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kernels/api/elements.h"
#include "kernels/api/rules/bias.h"

namespace attnd::cpu {
namespace {

// Contiguous K and V are read through this too, and never written.
HeadPages SourceOf(const Problem& problem, const Tensors& tensors, const WorkItem& item) {
  if (problem.paged()) {
    return HeadPagesOf(problem, tensors, problem.sequences[item.sequence].cache, item.kv_head);
  }
  return {.k = static_cast<char*>(const_cast<void*>(tensors.k)),
          .v = static_cast<char*>(const_cast<void*>(tensors.v)),
          .layout = {.kv_heads = problem.kv_heads},
          .head = item.kv_head};
}

ATTND_SHARED void FillRows(const char** rows, int32_t count, const char* first, int64_t pitch) {
  for (int32_t i = 0; i < count; ++i, first += pitch) rows[i] = first;
}

float FixedScale(const std::vector<float>& scales, int32_t kv_head) {
  return scales.empty() ? 1 : scales[kv_head];
}

// The same as Biased, whose conditional sum GCC will not vectorize.
float WithBias(float score, float bias) {
  const float kept = bias == kNoScore ? 0 : score;
  return kept + bias;
}

}  // namespace

ItemRows::ItemRows(const MicroKernels& micro, const Problem& problem, const Tensors& tensors,
                   const WorkItem& item, std::span<const int32_t> listed)
    : micro_(micro),
      problem_(problem),
      tensors_(tensors),
      item_(item),
      sequence_(problem.sequences[item.sequence]),
      listed_(listed),
      pages_(SourceOf(problem, tensors, item)),
      visibility_(problem.rules),
      score_scale_(problem.scale * FixedScale(problem.key_scales, item.kv_head)) {}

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

KeyRange ItemRows::KeysOf(int32_t first_query, int32_t queries) const {
  if (problem_.lists) return {0, static_cast<int32_t>(listed_.size())};
  return queries == 1 ? visibility_.KeysOf(sequence_, first_query)
                      : visibility_.KeysOf(sequence_, first_query, queries);
}

// With a list, it is the nearest listed key on either side of the query.
AlibiOrigin ItemRows::OriginOf(int32_t query) const {
  if (problem_.alibi_slopes.empty()) return {};
  if (listed_.empty()) return AlibiOriginOf(sequence_, query, KeysOf(query, 1));
  const int64_t diagonal = DiagonalOf(sequence_, query);
  auto nearest = std::ranges::lower_bound(listed_, diagonal);
  if (nearest == listed_.end() ||
      (nearest != listed_.begin() && diagonal - nearest[-1] < *nearest - diagonal)) {
    --nearest;
  }
  return AlibiOriginOf(sequence_, query, {*nearest, *nearest + 1});
}

void ItemRows::Locate(KeyRange keys, const char** k, const char** v, TokenScales* scales) const {
  if (scales != nullptr) scales->Clear();
  const HeadPages pages = pages_;
  const Sequence sequence = sequence_;
  const int64_t k_bytes = problem_.key_bytes();
  const int64_t v_bytes = problem_.value_bytes();
  const int32_t page_size = pages.layout.page_size;
  const int64_t step = page_size > 0 ? 1 : problem_.kv_heads;
  const bool by_token = problem_.scaling == Scaling::kByToken;
  const auto add_run = [&](int32_t key, int32_t count) __attribute__((always_inline)) {
    const int64_t vector = pages.layout.VectorOf(sequence, key, pages.head);
    FillRows(std::exchange(k, k + count), count, pages.k + vector * k_bytes, step * k_bytes);
    FillRows(std::exchange(v, v + count), count, pages.v + vector * v_bytes, step * v_bytes);
    if (!by_token) return;
    const TokenScales::Run run{pages.k_scales + vector, pages.v_scales + vector, count};
    run.Prefetch();
    if (scales != nullptr) scales->Add(run);
  };
  if (problem_.lists) {
    for (int32_t place = keys.begin; place < keys.end; ++place) add_run(listed_[place], 1);
    return;
  }
  // Keys lie evenly spaced up to the end of their page.
  for (int32_t key = keys.begin, run = 0; key < keys.end; key += run) {
    run = keys.end - key;
    if (page_size > 0) run = std::min(run, page_size - key % page_size);
    add_run(key, run);
  }
}

void ItemRows::WidenRow(const char* row, int32_t dim, float scale, float* to) const {
  const DType type = problem_.kv_dtype();
  if (problem_.scaling == Scaling::kFixed) return micro_.widen(type, row, dim, to);
  if (problem_.scaling == Scaling::kByToken) return micro_.dequantize(type, row, dim, scale, to);
  const auto& record = *reinterpret_cast<const MlaRecord*>(row);
  for (int first = 0; first < MlaRecord::kLatent; first += MlaRecord::kGroup) {
    micro_.dequantize(type, &record.latent[first], MlaRecord::kGroup,
                      record.scales[first / MlaRecord::kGroup], to + first);
  }
  micro_.widen(DType::kBF16, record.rotary, dim - MlaRecord::kLatent, to + MlaRecord::kLatent);
}

void ItemRows::RowAsBf16(const char* row, int32_t dim, char* to) const {
  constexpr int64_t kSize = SizeOf(DType::kBF16);
  if (!problem_.quantized) {
    std::memcpy(to, row, dim * kSize);
  } else if (problem_.scaling != Scaling::kMlaRecord) {
    micro_.dequantize_bf16(*problem_.quantized, row, dim, 1, to);
  } else {
    const auto& record = *reinterpret_cast<const MlaRecord*>(row);
    for (int first = 0; first < MlaRecord::kLatent; first += MlaRecord::kGroup) {
      micro_.dequantize_bf16(DType::kFp8, &record.latent[first], MlaRecord::kGroup,
                             record.scales[first / MlaRecord::kGroup], to + first * kSize);
    }
    std::memcpy(to + MlaRecord::kLatent * kSize, record.rotary, sizeof(record.rotary));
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
    const KeyRange keys = KeysOf(item_.QueryOf(row), 1).Within(item_.keys);
    const int32_t origin = OriginOf(item_.QueryOf(row)).key;
    for (int32_t key = 0; key < panel.line_keys; ++key) {
      const int32_t lane = key * rows.width + column;
      panel.key_begin[lane] = keys.begin - key;
      panel.key_end[lane] = keys.end - key;
      panel.alibi_origin[lane] = origin - key;
      panel.slope[lane] = problem_.lists ? 0 : SlopeOf(row);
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
  AdjustScores(rows, keys, panel.scores, rows.width, 1);
  micro_.softmax(panel, lines);
}

void ItemRows::AdjustScores(const RowPanel& rows, KeyRange keys, float* scores, int64_t key_pitch,
                            int64_t row_pitch) const {
  const bool masked = !problem_.lists && FirstMaskedKey(sequence_) < keys.end;
  const bool listed_alibi = problem_.lists && !problem_.alibi_slopes.empty();
  if (!masked && !listed_alibi && !problem_.bias) return;
  for (int32_t row = rows.first; row < rows.first + rows.count; ++row, scores += row_pitch) {
    if (masked) ApplyMask(row, keys, scores, key_pitch);
    if (listed_alibi) AddListedAlibi(row, keys, scores, key_pitch);
    if (problem_.bias) AddBias(*problem_.bias, row, keys, scores, key_pitch);
  }
}

void ItemRows::ApplyMask(int32_t row, KeyRange keys, float* scores, int64_t pitch) const {
  const int32_t query = item_.QueryOf(row);
  for (int32_t key = std::max(keys.begin, FirstMaskedKey(sequence_)); key < keys.end; ++key) {
    if (MaskHides(sequence_, tensors_.masks, query, key))
      scores[(key - keys.begin) * pitch] = kNoScore;
  }
}

void ItemRows::AddListedAlibi(int32_t row, KeyRange keys, float* scores, int64_t pitch) const {
  const float slope = SlopeOf(row);
  const int32_t query = item_.QueryOf(row);
  const int64_t diagonal = DiagonalOf(sequence_, query);
  const int64_t nearest = std::abs(OriginOf(query).key - diagonal);
  for (const int32_t key : listed_.subspan(keys.begin, keys.size())) {
    *scores -= slope * static_cast<float>(std::abs(key - diagonal) - nearest);
    scores += pitch;
  }
}

void ItemRows::AddBias(const Bias& bias, int32_t row, KeyRange keys, float* scores,
                       int64_t pitch) const {
  const void* const own = ElementAt(bias.dtype, tensors_.bias,
                                    BiasRowOf(bias, sequence_, problem_.paged(), item_.sequence,
                                              item_.HeadOf(row), item_.QueryOf(row)));
  std::array<float, 128> terms;
  for (int32_t first = keys.begin, count = 0; first < keys.end;
       first += count, scores += count * pitch) {
    count = std::min<int32_t>(terms.size(), keys.end - first);
    if (bias.key_stride == 0) {
      std::fill_n(terms.begin(), count, LoadElement(bias.dtype, own, 0));
    } else if (problem_.lists) {
      for (int32_t i = 0; i < count; ++i)
        terms[i] = LoadElement(bias.dtype, own, listed_[first + i]);
    } else {
      // A panel's rows are too many streams for the hardware's prefetcher.
      const auto* const from = static_cast<const char*>(ElementAt(bias.dtype, own, first));
      Prefetch(from + int64_t{keys.size()} * SizeOf(bias.dtype),
               int64_t{count} * SizeOf(bias.dtype));
      micro_.widen(bias.dtype, from, count, terms.data());
    }
    if (pitch == 1) {
      std::transform(scores, scores + count, terms.begin(), scores, WithBias);
    } else {
      for (int32_t i = 0; i < count; ++i) scores[i * pitch] = WithBias(scores[i * pitch], terms[i]);
    }
  }
}

void ItemRows::Finish(int32_t row, const RowState& state) const {
  const AlibiOrigin origin = OriginOf(item_.QueryOf(row));
  const RowResult result =
      FinishRow(state.max - SlopeOf(row) * origin.gap, state.sum,
                problem_.sinks.empty() ? kNoScore : problem_.sinks[item_.HeadOf(row)]);
  const int64_t vector = QueryVector(row);
  if (tensors_.lse != nullptr) tensors_.lse[vector] = result.lse;
  const float scale = FixedScale(problem_.value_scales, item_.kv_head);
  const int dim = problem_.value_dim;
  const DType type = problem_.dtype;
  PrefetchAfter(row, tensors_.out, dim);
  std::array<float, kMaxHeadDim> out;
  for (int d = 0; d < dim; ++d) out[d] = state.output[d] * result.factor * scale;
  micro_.narrow(type, out.data(), dim, ElementAt(type, tensors_.out, vector * dim));
}

}  // namespace attnd::cpu
