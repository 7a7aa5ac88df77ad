// Cuts a Select into work items.
#pragma once

#include <cstdint>

#include "kernels/api/plan.h"
#include "kernels/api/select.h"

namespace attnd::cpu {

// An item has all heads of a few queries. Where that would leave workers idle, its keys are split,
// between blocks. The plan has one domain, with the longest items first.
Plan PlanSelect(const Problem& problem, const Selector& selector, int32_t workers);

}  // namespace attnd::cpu
