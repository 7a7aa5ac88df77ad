// Select: scores a sequence's cached index keys for each query, and lists the best.
#pragma once

#include <cstdint>

#include "kernels/api/problem.h"

namespace attnd {

// Its problem is paged, has v_in_k and one KV head, and its q_heads are the index heads. Of the
// options it has only the position rules, masks and the scale. A candidate is a visible key, or a
// block that has one.
//
// The list has the `count` candidates with the highest scores, as KeyLists names them, in rising
// order and then -1. Of equal scores the lower position wins, and NaN counts as +inf.
struct Selector {
  int32_t count = 1;
  // With 0, a key's score is the sum over heads j of weights[j] * relu(scale * q[j] . k), and the
  // heads share a list. Otherwise each head has a list of blocks of this many positions, and a
  // block's score is the largest scale * q[j] . k among its visible keys.
  int32_t block = 0;
  // With blocks: the query's own block and those before it, this many in all, score +inf.
  int32_t local_blocks = 0;

  KeyLists ListsFor(const Problem& problem) const {
    return block == 0 ? KeyLists{count} : KeyLists{count, block, problem.q_heads};
  }
  bool operator==(const Selector&) const = default;
};

// What Select has beside Tensors, whose out and lse are null.
struct SelectTensors {
  const float* weights = nullptr;  // [query_rows, q_heads] in Tensors::memory. Null with blocks.
  int32_t* indices = nullptr;      // The result, in the shape of Selector::ListsFor.
  Memory indices_memory = Memory::kHost;
};

}  // namespace attnd
