// Cuts a Select into pieces that share one scratch, and deals each piece's keys evenly to the
// blocks that score them. A pure function.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/gpu/kernels/select/launch.h"

namespace attnd::gpu {

// A run of query rows, which one launch scores and the next chooses for.
struct SelectPiece {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t grades = 0;
  int64_t first_item = 0;  // ScoreItem::next counts from here.
  uint32_t blocks = 0;     // 0 when no query sees a key.
};

struct SelectPlan {
  std::vector<SelectPiece> pieces;
  std::vector<ScoreItem> items;
  std::vector<GradedQuery> queries;  // One for each row.
};

struct SelectLimits {
  int32_t multiprocessors = 1;
  // A piece exceeds these only if its first item's queries do, and the grades only for one query.
  int64_t grades = 0;
  Seconds piece{};
};

SelectPlan PlanSelect(const Problem& problem, const Selector& selector, const ScoreTiling& tiling,
                      const SelectLimits& limits);

}  // namespace attnd::gpu
