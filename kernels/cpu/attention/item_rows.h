// The operations on a work item's rows that all attention drivers share.
#pragma once

#include <cstdint>

#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/cpu/simd/micro_kernels.h"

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

// Borrows all that it is given.
class ItemRows {
 public:
  ItemRows(const MicroKernels& micro, const Problem& problem, const Tensors& tensors,
           const WorkItem& item);

  const WorkItem& item() const { return item_; }
  // The factor that turns q times a stored key into a score.
  float score_scale() const { return score_scale_; }

  // The keys that any query of the item's sequence sees by position.
  KeyRange SequenceKeys() const { return visibility_.KeysOf(sequence_, 0, sequence_.queries); }

  // Gives the addresses of the keys' rows of K and V.
  void Locate(KeyRange keys, const char** k, const char** v) const;
  // The share of `all` that a panel's product prefetches.
  RowsAhead ShareOf(const RowPanel& rows, RowsAhead all) const;
  void WidenQuery(int32_t row, float* to) const;

  // Starts the softmax of rows [first, first + count), whose panel has its shape and its lines.
  void Begin(RowPanel& rows) const;
  // Turns the panel's scores for `keys` into probabilities.
  void ToProbabilities(const RowPanel& rows, KeyRange keys) const;
  // Hides the keys that the sequence's mask excludes. `scores` points to the score of the first row
  // and the first key.
  void ApplyMask(const RowPanel& rows, KeyRange keys, float* scores, int64_t key_pitch,
                 int64_t row_pitch) const;
  // Writes out and lse, given the state after all of the row's keys.
  void Finish(int32_t row, const RowState& state) const;

 private:
  // The row's index in q, out and lse, counted in vectors.
  int64_t QueryVector(int32_t row) const;
  // Prefetches a later row of q or out.
  void PrefetchAfter(int32_t row, const void* tensor, int32_t dim) const;
  float SlopeOf(int32_t row) const;

  const MicroKernels& micro_;
  const Problem& problem_;
  const Tensors& tensors_;
  const WorkItem& item_;
  const Sequence& sequence_;
  const Visibility visibility_;
  const float score_scale_;
};

}  // namespace attnd::cpu
