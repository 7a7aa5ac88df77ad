// What the scheduler hands to a back end: for each cache domain, work items in order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/api/visibility.h"
#include "kernels/base/host_device.h"

namespace attnd {

// How a kernel wants its work cut. A row is one query of one query head.
struct Tiling {
  int32_t rows = 128;       // The most rows in an item.
  int32_t keys = 64;        // Keys read in one step.
  int32_t row_step = 128;   // An item costs as much as if its rows were rounded up to this.
  bool fold_heads = false;  // Whether an item may hold several query heads of one KV head.
  // An item's keys may be cut into splits of at least this many, which the kernel merges. 0 when it
  // cannot.
  int32_t split_keys = 0;
  int32_t items_per_worker = 1;  // How many items a worker runs at once.
  bool shares_keys =
      false;  // Whether an item may have members. It needs fold_heads and split_keys.

  int32_t HeadsPerItem(int32_t group_size) const {
    return fold_heads ? std::min(group_size, rows) : 1;
  }
  int32_t QueriesPerItem(const Problem& problem) const {
    return problem.lists ? 1 : rows / HeadsPerItem(problem.group_size());
  }

  bool operator==(const Tiling&) const = default;
};

// Some rows of one sequence against a range of one KV head's keys. The range may be empty: the
// rows' results must still be written. With index lists it has one query: see rules/lists.h.
struct alignas(16) WorkItem {
  int32_t sequence = 0;
  int32_t kv_head = 0;
  int32_t first_head = 0;
  int32_t heads = 0;
  int32_t first_query = 0;
  int32_t queries = 0;
  KeyRange keys;
  // When the rows' keys are divided by split-K, this is split `split` of `splits`, and the splits
  // keep their partial results at indices [first_partial, first_partial + splits). They are merged
  // in that order, and the sink is counted then.
  int32_t split = 0;
  int32_t splits = 1;
  int32_t first_partial = 0;
  // Unless this is -1, the keys are shared and all visible, and query i is
  // Plan::members[first_member
  // + i]. `sequence` then only gives the pages.
  int32_t first_member = -1;

  ATTND_SHARED int32_t rows() const { return heads * queries; }
  ATTND_SHARED int32_t QueryOf(int32_t row) const { return first_query + row / heads; }
  ATTND_SHARED int32_t HeadOf(int32_t row) const { return first_head + row % heads; }
};

// A query of an item whose keys are shared. Its heads' partial results go to one of its own
// sequence's partials, from `row` on.
struct Member {
  int32_t query_row = 0;
  int32_t partial = 0;
  int32_t row = 0;
};

struct Plan {
  Tiling tiling;
  std::vector<std::vector<WorkItem>> domains;  // Parallel to Topology::domains.
  std::vector<Member> members;
  std::vector<WorkItem> merges;  // Split 0 of each set of splits, the largest sets first.
  int32_t partials = 0;          // For partial results.
  int32_t partial_rows = 0;      // The most rows of an item that is a split.

  int64_t size() const {
    int64_t total = 0;
    for (const auto& items : domains) total += static_cast<int64_t>(items.size());
    return total;
  }
};

template <typename T>
ATTND_SHARED constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
ATTND_SHARED constexpr T RoundUp(T value, T step) {
  return CeilDiv(value, step) * step;
}

}  // namespace attnd
