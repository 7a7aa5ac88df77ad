// Lets decoding sequences that hold the same pages, as forks do, read them once. Pure functions.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/api/plan.h"

namespace attnd::scheduler {

// Whether the problem's options let its sequences share keys.
inline bool MayShareKeys(const Problem& problem) {
  return problem.paged() && !problem.batch_invariant && problem.alibi_slopes.empty() &&
         !problem.lists && !problem.bias;
}

// The value for Problem::shared: the long branches of the tree of the sequences' leading pages.
std::vector<SharedKeys> FindSharedKeys(const Problem& problem, std::span<const int32_t> pages);

// Moves shared keys to items of their own, and points those items at the partials of the sequences
// that share them, their members. Call the methods in order. It borrows the problem.
class Sharing {
 public:
  // `items` are those of decoding sequences, before split-K.
  Sharing(const Problem& problem, const Tiling& tiling, std::vector<WorkItem>& items);

  // Counts each sequence's shared splits. `splits` are the items after split-K.
  void Count(std::span<const WorkItem> splits);
  // Returns how many shared splits an ordinary item's rows have. They get the partials from `first`
  // on.
  int32_t TakePartials(const WorkItem& item, int32_t first);
  void ListMembers(std::span<WorkItem> splits, Plan& plan);

 private:
  int32_t& EntryOf(int32_t sequence, int32_t kv_head) {
    return entries_[int64_t{sequence} * problem_.kv_heads + kv_head];
  }

  const Problem& problem_;
  // The sequences of each shared item. Until ListMembers, first_member is an index into this.
  std::vector<std::vector<int32_t>> teams_;
  // For each KV head of each sequence: first its number of shared splits, and after TakePartials
  // the index of their next partial.
  std::vector<int32_t> entries_;
};

}  // namespace attnd::scheduler
