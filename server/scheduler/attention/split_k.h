// Cuts the keys of decoding sequences into parts, so that a few long ones reach every worker.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/api/plan.h"

namespace attnd::scheduler {

// Returns the items longest first, which is the order in which idle workers should take them.
// Shared keys get items of their own, and items that would end well after an even share of the
// whole are cut there. With several `homes`, all this holds for each of DivideHeads' ranges in
// turn.
std::vector<WorkItem> CutToBalance(const Problem& problem, std::vector<WorkItem> items,
                                   int32_t workers, int32_t homes, Plan& plan);

// For batch_invariant: appends the item's parts, which depend on that item alone.
void CutAlone(const WorkItem& item, std::vector<WorkItem>& parts, Plan& plan);

// The most parts that CutAlone makes of an item with up to this many keys.
int32_t MostPartsAlone(int32_t keys, const Tiling& tiling);

}  // namespace attnd::scheduler
