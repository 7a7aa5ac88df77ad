// Checks index lists, and resolves them as rules/lists.h describes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/api/plan.h"
#include "kernels/api/problem.h"

namespace attnd::cpu {

// An error if one of the query's lists has an entry out of range.
absl::Status CheckLists(const Problem& problem, KeyLists lists, const Tensors& tensors,
                        int64_t query_row);

// One worker's current list. Each item resolves its own, which takes a few cycles for each key, so
// no list needs memory or a pass of its own.
class ResolvedList {
 public:
  // It reads each entry once, and one that has left its range since CheckLists names no key.
  void Resolve(const Problem& problem, KeyLists lists, const Tensors& tensors,
               const WorkItem& item);
  std::span<const int32_t> keys() const { return keys_; }

 private:
  // Puts entries_, which lie in [first, last], in rising order and drops repeats.
  void Sort(int64_t first, int64_t last);

  std::vector<int32_t> entries_;
  std::vector<uint64_t> bitmap_;
  std::vector<int32_t> keys_;
};

}  // namespace attnd::cpu
