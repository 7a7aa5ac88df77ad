// Checks and cuts a call's index lists and its bias. An absent tensor passes, and stays absent.
#pragma once

#include <algorithm>

#include "client/cpp/split/parts.h"

namespace attnd::client {

inline int64_t IndexBlockOf(const v1::AttentionOptions& options) {
  return options.has_index_block() ? options.index_block() : 1;
}

// Accepts lists for so many tokens. `kv_heads` is 0 if it is not known.
absl::Status CheckLists(const TensorView& indices, const v1::AttentionOptions& options,
                        int64_t tokens, int64_t kv_heads);

// The lists that serve those KV heads.
inline TensorView ListsOf(const TensorView& indices, Range kv_heads) {
  return indices.shape.size() == 3 && indices.shape[1] > 1 ? ColumnsOf(indices, kv_heads) : indices;
}

// The keys of one sequence that a part of a call has, by position.
struct KeysInPart {
  Range whole;
  Range own;
  int64_t origin = 0;  // What the part calls position 0: a multiple of the block.
};

// Rewrites some `rows` of dense lists on the host, so that they name only the part's keys. The
// server cannot then see an entry that is out of range, so that is an error here.
absl::Status KeepEntries(const TensorView& indices, Range rows, int64_t block, KeysInPart keys);

// Of a call's scores. Queries and keys are those of the longest sequences that have any scores.
struct ScoreSizes {
  void Cover(int64_t own_queries, int64_t own_keys) {
    queries = std::max(queries, own_queries);
    if (own_queries > 0) keys = std::max(keys, own_keys);
  }

  int64_t sequences = 0;
  int64_t heads = 0;  // 0 if it is not known.
  int64_t queries = 0;
  int64_t keys = 0;
};

absl::Status CheckBias(const TensorView& bias, v1::DataType q_dtype, const ScoreSizes& scores);

// Queries and keys count from each sequence's first.
struct ScoreRanges {
  static constexpr Range kAll = {0, INT64_MAX};

  Range sequences = kAll;
  Range heads = kAll;
  Range queries = kAll;
  Range keys = kAll;
};

// The bias of those scores, in four dimensions. One that is broadcast stays so.
TensorView BiasOf(const TensorView& bias, const ScoreRanges& scores);

}  // namespace attnd::client
