// Computes work items with an online softmax, one tile of keys at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <vector>

#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/cpu/micro_kernels.h"

namespace attnd::cpu {

// One worker's state for one call. A tile of K and V is copied once into contiguous floats, where
// it stays in L2 while every panel of the item passes over it.
class TiledAttention {
 public:
  // `scratch` is the worker's own memory. It grows as needed, and is kept from call to call.
  TiledAttention(const MicroKernels& micro, const Problem& problem, const Tensors& tensors,
                 const Tiling& tiling, std::vector<float>& scratch);

  // Leaves the item's rows undefined after a stop request.
  void Run(const WorkItem& item, const std::stop_token& stop);

 private:
  struct Rows {
    Panel panel;
    int32_t first;      // In the item.
    int32_t count;      // Lanes past this repeat the last row.
    KeyRange any;       // The keys that some row sees by position.
    KeyRange interior;  // The keys that all rows see by position.
  };

  void Begin(Rows& rows);
  void LoadTile(KeyRange tile);
  void Absorb(const Rows& rows, KeyRange tile);
  void ApplyMask(const Rows& rows, KeyRange keys);
  void Finish(const Rows& rows);
  // Counts vectors in q, out and lse.
  int64_t QueryVector(int32_t row) const;
  int WidthOf(const Rows& rows) const { return rows.panel.vectors * micro_.lanes; }

  const MicroKernels& micro_;
  const Problem& problem_;
  const Tensors& tensors_;
  const Visibility visibility_;
  const int32_t tile_keys_;
  const int32_t panel_rows_;
  const int64_t key_pitch_;
  const int64_t value_pitch_;
  const int64_t output_lines_;

  float* keys_ = nullptr;
  float* values_ = nullptr;
  std::vector<Rows> panels_;
  WorkItem item_;
  Sequence sequence_;
};

}  // namespace attnd::cpu
