// Lets decoding sequences that hold the same pages, as forks do, read them once. Pure functions.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/api/plan.h"

namespace attnd::scheduler {

// Whether the problem's options let its sequences share keys.
inline bool MayShareKeys(const Problem& problem) {
  return problem.paged() && !problem.batch_invariant && problem.alibi_slopes.empty();
}

// The value for Problem::shared: the long branches of the tree of the sequences' leading pages.
std::vector<SharedKeys> FindSharedKeys(const Problem& problem, std::span<const int32_t> pages);

// Moves shared keys to items of their own, and ties those to their members' places. Call the
// methods in order. It borrows the problem.
class Sharing {
 public:
  // `items` are those of decoding sequences, uncut.
  Sharing(const Problem& problem, const Tiling& tiling, std::vector<WorkItem>& items);

  // `parts` are the items after cutting.
  void Count(std::span<const WorkItem> parts);
  // Returns how many shared parts an ordinary item's rows have. They get places from `first` on.
  int32_t TakePlaces(const WorkItem& item, int32_t first);
  void ListMembers(std::span<WorkItem> parts, Plan& plan);

 private:
  int32_t& EntryOf(int32_t sequence, int32_t kv_head) {
    return entries_[int64_t{sequence} * problem_.kv_heads + kv_head];
  }

  const Problem& problem_;
  // The sequences of each shared item. Until ListMembers, first_member is an index into this.
  std::vector<std::vector<int32_t>> teams_;
  // For each KV head of each sequence, its shared parts, and later the next of their places.
  std::vector<int32_t> entries_;
};

}  // namespace attnd::scheduler
