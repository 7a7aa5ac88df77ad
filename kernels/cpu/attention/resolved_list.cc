#include "kernels/cpu/attention/resolved_list.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "kernels/api/rules/lists.h"

namespace attnd::cpu {
namespace {

// A comparison sort takes as long for each entry as a bitmap does for this many words.
constexpr int64_t kWordsPerEntry = 32;

}  // namespace

absl::Status CheckLists(const Problem& problem, KeyLists lists, const Tensors& tensors,
                        int64_t query_row) {
  const Sequence sequence = *std::ranges::partition_point(
      problem.sequences,
      [&](const Sequence& each) { return each.query_row + each.queries <= query_row; });
  const int64_t count = int64_t{lists.heads} * lists.entries;
  for (const int32_t entry : std::span(tensors.indices + query_row * count, count)) {
    if (!IsInRange(lists, sequence, problem.paged(), entry))
      return IndexOutOfRange(query_row, entry);
  }
  return absl::OkStatus();
}

void ResolvedList::Resolve(const Problem& problem, KeyLists lists, const Tensors& tensors,
                           const WorkItem& item) {
  const Sequence sequence = problem.sequences[item.sequence];
  const KeyRange visible = Visibility(problem.rules).KeysOf(sequence, item.first_query);
  keys_.clear();
  if (visible.size() == 0) return;
  const int64_t list = int64_t{sequence.query_row + item.first_query} * lists.heads +
                       (lists.heads == 1 ? 0 : item.kv_head);
  entries_.assign(tensors.indices + list * lists.entries,
                  tensors.indices + (list + 1) * lists.entries);
  const int64_t first = (sequence.key_position + visible.begin) / lists.block;
  const int64_t last = (sequence.key_position + visible.end - 1) / lists.block;
  std::erase_if(entries_, [&](int32_t entry) { return entry < first || entry > last; });
  Sort(first, last);

  keys_.resize(std::min<int64_t>(std::ssize(entries_) * lists.block, visible.size()));
  auto next = keys_.begin();
  for (const int32_t entry : entries_) {
    const KeyRange named = KeysNamedBy(lists, sequence, entry).Within(visible);
    for (int32_t key = named.begin; key < named.end; ++key) {
      if (!MaskHides(sequence, tensors.masks, item.first_query, key)) *next++ = key;
    }
  }
  keys_.erase(next, keys_.end());
}

void ResolvedList::Sort(int64_t first, int64_t last) {
  // Select's lists need nothing.
  if (std::ranges::adjacent_find(entries_, std::greater_equal()) == entries_.end()) return;
  const int64_t words = (last - first) / 64 + 1;
  if (words > kWordsPerEntry * std::ssize(entries_)) {
    std::ranges::sort(entries_);
    entries_.erase(std::ranges::unique(entries_).begin(), entries_.end());
    return;
  }
  bitmap_.assign(words, 0);
  for (const int32_t entry : entries_) {
    const uint64_t bit = entry - first;
    bitmap_[bit / 64] |= uint64_t{1} << bit % 64;
  }
  entries_.clear();
  for (int64_t word = 0; word < words; ++word) {
    for (uint64_t bits = bitmap_[word]; bits != 0; bits &= bits - 1) {
      entries_.push_back(static_cast<int32_t>(first + 64 * word + std::countr_zero(bits)));
    }
  }
}

}  // namespace attnd::cpu
