// What the entries of an index list mean. Every fast kernel shares this; the reference keeps its
// own copy.
//
// A device first resolves each list: it finds the keys that the list names and that pass every
// other rule, once each and in rising order. A work item then has one query, and its `keys` are
// places in that resolved list. They go up to MostListed, and the list may end sooner.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "kernels/api/visibility.h"
#include "kernels/base/host_device.h"

namespace attnd {

inline constexpr int32_t kNoIndex = -1;

// The most keys in the resolved list of a query that sees `visible` by position.
ATTND_SHARED int32_t MostListed(const KeyLists& lists, KeyRange visible) {
  return static_cast<int32_t>(
      Clamp<int64_t>(int64_t{lists.entries} * lists.block, 0, visible.size()));
}

// The keys that an entry names. It is empty for kNoIndex.
ATTND_SHARED KeyRange KeysNamedBy(const KeyLists& lists, const Sequence& sequence, int32_t entry) {
  const int64_t first = int64_t{entry} * lists.block - sequence.key_position;
  return {static_cast<int32_t>(Clamp<int64_t>(first, 0, sequence.keys)),
          static_cast<int32_t>(Clamp<int64_t>(first + lists.block, 0, sequence.keys))};
}

// A paged sequence starts after position 0 only when a window has left its first keys behind. An
// entry may name those, and they are hidden.
ATTND_SHARED bool IsInRange(const KeyLists& lists, const Sequence& sequence, bool paged,
                            int32_t entry) {
  return entry == kNoIndex || KeysNamedBy(lists, sequence, entry).size() > 0 ||
         (paged && entry >= 0 && int64_t{entry} * lists.block < sequence.key_position);
}

inline absl::Status IndexOutOfRange(int64_t query_row, int32_t entry) {
  return absl::InvalidArgumentError(
      absl::StrCat("indices[", query_row, "] has ", entry,
                   ", but each entry must be -1 or name a key of its sequence"));
}

}  // namespace attnd
