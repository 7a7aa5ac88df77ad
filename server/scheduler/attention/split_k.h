// Split-K: divides the keys of items into splits, so that a few long sequences can
// occupy every worker.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/api/plan.h"

namespace attnd::scheduler {

// For decode. Returns the items longest first, which is the order in which idle workers should take
// them. Shared keys get items of their own, and items that would end well after an even share of
// the whole are split at that point. With several `homes`, all this holds for each of DivideHeads'
// ranges in turn.
std::vector<WorkItem> SplitToBalance(const Problem& problem, std::vector<WorkItem> items,
                                     int32_t workers, int32_t homes, Plan& plan);

// For any other plan. `items` are in the order in which idle workers take them, and stay so. Those
// that would end last are split, if that saves more time than the merge costs, and more than
// `least_gain` of the whole. Returns whether any was.
bool SplitTail(std::vector<WorkItem>& items, int32_t workers, double least_gain, Plan& plan);

// For batch_invariant: appends the item's splits, which depend on its sequence alone.
void SplitInvariantly(const Problem& problem, const WorkItem& item, std::vector<WorkItem>& splits,
                      Plan& plan);

// The most splits that SplitInvariantly makes of an item with up to this many keys, in a sequence
// with this many queries.
int32_t MostInvariantSplits(const Problem& problem, int32_t queries, int32_t keys,
                            const Tiling& tiling);

}  // namespace attnd::scheduler
