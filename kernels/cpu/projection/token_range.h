// A part of a projection, for when all of its x would not fit the workspace once packed.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/api/backend.h"
#include "kernels/api/elements.h"

namespace attnd::cpu {

// The tokens [first, first + count) as a projection of their own. Both ends lie between the plan's
// tiles, so each tile is computed as it is in the whole, and gives the same bits.
class TokenRange {
 public:
  TokenRange(const BoundProjection& whole, std::span<const TokenRows> rows, int32_t first,
             int32_t count)
      : plan_{.shape = whole.plan->shape}, product_(whole) {
    product_.projection.tokens = count;
    product_.plan = &plan_;
    for (const std::vector<OutputTile>& tiles : whole.plan->domains) {
      std::vector<OutputTile>& own = plan_.domains.emplace_back();
      for (OutputTile tile : tiles) {
        tile.first_token -= first;
        if (tile.first_token >= 0 && tile.first_token < count) own.push_back(tile);
      }
    }
    const Projection& sizes = whole.projection;
    int64_t start = -first;
    for (const TokenRows& caller : rows) {
      const int64_t skipped = std::max<int64_t>(-start, 0);
      const int64_t taken = std::min<int64_t>(caller.tokens, count - start) - skipped;
      start += caller.tokens;
      if (taken <= 0) continue;
      rows_.push_back({ElementAt(sizes.dtype, caller.x, skipped * sizes.inputs),
                       ElementAt(sizes.dtype, caller.y, skipped * sizes.outputs),
                       static_cast<int32_t>(taken)});
    }
  }
  TokenRange(const TokenRange&) = delete;
  TokenRange& operator=(const TokenRange&) = delete;

  const BoundProjection& product() const { return product_; }
  std::span<const TokenRows> rows() const { return rows_; }

 private:
  ProjectionPlan plan_;
  BoundProjection product_;
  std::vector<TokenRows> rows_;
};

}  // namespace attnd::cpu
