// Making, shortening and freeing the sequences of a pool whose pages are the server's.
#pragma once

#include <span>
#include <vector>

#include "server/store/kv/sequence_lock.h"

namespace attnd::store {

// The results of these two have no handle or lease yet, and must be released in the end.
absl::StatusOr<Sequences> MakeSequences(const std::shared_ptr<Pool>& pool, int64_t count);
// One child for each of the lock's sequences. Like the next two, it needs the lock's turn.
absl::StatusOr<Sequences> Fork(const SequenceLock& held);

// Cuts all of the lock's sequences, or none. It cuts every layer, unless it is given `only` one.
absl::Status Truncate(const SequenceLock& held, std::span<const int64_t> lengths, uint64_t number,
                      const Layer* only = nullptr);

struct SequenceSummary {
  std::vector<int64_t> lengths;  // By rising layer number.
  std::vector<int64_t> pages;
  uint64_t write_number = 0;
};
SequenceSummary Summarize(const StoredSequence& sequence);

// Refuses new calls on them, and frees their pages once the calls that have entered are over.
void Release(const Sequences& sequences);

}  // namespace attnd::store
