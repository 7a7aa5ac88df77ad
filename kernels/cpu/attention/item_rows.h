// The operations on a work item's rows that all attention drivers share.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/api/rules/softmax.h"
#include "kernels/cpu/attention/head_pages.h"
#include "kernels/cpu/attention/token_scales.h"
#include "kernels/cpu/simd/micro_kernels.h"
#include "kernels/cpu/simd/prefetch.h"

namespace attnd::cpu {

// Some of an item's rows, in one panel.
struct RowPanel {
  Panel panel;
  int32_t first;      // The first row's index in the item.
  int32_t count;      // Rows of the panel past this repeat the last.
  int32_t width;      // The panel's rows.
  KeyRange any;       // The keys that some row sees by position.
  KeyRange interior;  // The keys that all rows see by position.
};

// A row's softmax over some keys. Its probabilities are exp(score - max), with ALiBi's distance
// measured from the row's origin.
struct RowState {
  float max;
  float sum;
  const float* output;  // The weighted sum of stored values.
};

// With index lists, every KeyRange here counts places in `listed`, the item's resolved list, so a
// driver meets one run of keys that are all visible. Borrows all that it is given.
class ItemRows {
 public:
  ItemRows(const MicroKernels& micro, const Problem& problem, const Tensors& tensors,
           const WorkItem& item, std::span<const int32_t> listed);

  const WorkItem& item() const { return item_; }
  // The factor that turns q times a stored key into a score.
  float score_scale() const { return score_scale_; }

  // The keys that any query of the item's sequence sees by position, or with lists the item's own.
  KeyRange SequenceKeys() const { return KeysOf(0, sequence_.queries); }

  // Gives the addresses of the keys' rows of K and V, and of their scales, which it prefetches.
  void Locate(KeyRange keys, const char** k, const char** v, TokenScales* scales = nullptr) const;
  // For a row of K or V that is read soon. A core that drops prefetches keeps more of those into
  // L1.
  ATTND_SHARED void PrefetchSoon(const char* row, int32_t bytes) const {
    micro_.drops_prefetches ? PrefetchRow<kIntoL1>(row, bytes) : PrefetchRow(row, bytes);
  }
  // Widens the first `dim` elements of a row of K or V. A record's scales are applied, and so is
  // `scale` in pages that are scaled by token.
  void WidenRow(const char* row, int32_t dim, float scale, float* to) const;
  // The same for bf16 queries. A token's scale is left out, so only a record's elements are
  // rounded.
  void RowAsBf16(const char* row, int32_t dim, char* to) const;
  // The share of `all` that a panel's product prefetches.
  RowsAhead ShareOf(const RowPanel& rows, RowsAhead all) const;
  void WidenQuery(int32_t row, float* to) const;

  // Starts the softmax of rows [first, first + count), whose panel has its shape and its lines.
  void Begin(RowPanel& rows) const;
  // Turns the panel's scores for `keys` into probabilities.
  void ToProbabilities(const RowPanel& rows, KeyRange keys) const;
  // Applies what is looked up for each score: the mask, the bias, and with lists ALiBi. `scores`
  // points to the score of the first row and the first key.
  void AdjustScores(const RowPanel& rows, KeyRange keys, float* scores, int64_t key_pitch,
                    int64_t row_pitch) const;
  // Writes out and lse, given the state after all of the row's keys.
  void Finish(int32_t row, const RowState& state) const;

 private:
  // The row's index in q, out and lse, counted in vectors.
  int64_t QueryVector(int32_t row) const;
  // Prefetches a later row of q or out.
  void PrefetchAfter(int32_t row, const void* tensor, int32_t dim) const;
  float SlopeOf(int32_t row) const;
  KeyRange KeysOf(int32_t first_query, int32_t queries) const;
  AlibiOrigin OriginOf(int32_t query) const;
  // Each of these takes one row's scores, which lie `pitch` apart.
  void ApplyMask(int32_t row, KeyRange keys, float* scores, int64_t pitch) const;
  void AddBias(const Bias& bias, int32_t row, KeyRange keys, float* scores, int64_t pitch) const;
  void AddListedAlibi(int32_t row, KeyRange keys, float* scores, int64_t pitch) const;

  const MicroKernels& micro_;
  const Problem& problem_;
  const Tensors& tensors_;
  const WorkItem& item_;
  const Sequence& sequence_;
  const std::span<const int32_t> listed_;
  const HeadPages pages_;
  const Visibility visibility_;
  const float score_scale_;
};

}  // namespace attnd::cpu
