// One row of an item: which keys it sees, and where its query and its result lie.
#pragma once

#include "kernels/api/rules/softmax.h"
#include "kernels/gpu/kernels/launch.h"
#include "kernels/mi300x/common/elements.h"

namespace attnd::mi300x {

inline constexpr float kLog2E = 1.44269504F;

// The maximum score and the sum of the probabilities exp(score - max) over some of a row's keys.
// With no keys, max is kNoScore.
struct Total {
  // The factor that rescales these probabilities to a maximum that is at least as large.
  ATTND_DEVICE float FactorFor(float larger) const {
    return max == larger ? 1 : Exp2((max - larger) * kLog2E);
  }

  float max;
  float sum;
};

// Rows past the item's end repeat its last one, and write nothing.
struct Row {
  ATTND_DEVICE Row(const gpu::Arguments& arguments, const Sequence& sequence, const WorkItem& item,
                   int number)
      : arguments(arguments),
        sequence(sequence),
        item(item),
        present(number < item.rows()),
        index(present ? number : item.rows() - 1),
        query(item.QueryOf(index)),
        head(item.HeadOf(index)) {}

  ATTND_DEVICE bool shared() const { return item.first_member >= 0; }
  ATTND_DEVICE const Member& member() const { return arguments.members[item.first_member + query]; }

  // The row's index in q, out and lse, counted in vectors.
  ATTND_DEVICE int64_t vector() const {
    return int64_t{shared() ? member().query_row : sequence.query_row + query} * arguments.q_heads +
           head;
  }

  template <typename T>
  ATTND_DEVICE const T* q() const {
    return static_cast<const T*>(arguments.q) + vector() * arguments.key_dim;
  }

  // The keys that the row sees, over all splits.
  ATTND_DEVICE KeyRange keys() const {
    return shared() ? item.keys : arguments.visibility.KeysOf(sequence, query);
  }

  ATTND_DEVICE float slope() const {
    return arguments.alibi_slopes ? Load<float>(arguments.alibi_slopes + head) : 0;
  }

  // The row's index in SplitPartials, for the given split.
  ATTND_DEVICE int64_t partial_row(int split) const {
    const int64_t rows = arguments.partials.rows;
    return shared() ? member().partial * rows + member().row + index % item.heads
                    : (item.first_partial + split) * rows + index;
  }

  // Writes out and lse from a result over all of the row's keys. for_each_four(take) calls
  // take(column, values) for this lane's columns, and one lane of the row `leads`.
  template <typename T, bool Ragged, typename ForEachFour>
  ATTND_DEVICE void WriteWhole(Total total, bool leads, ForEachFour for_each_four) const {
    if (!present) return;
    if (arguments.alibi_slopes) total.max -= slope() * AlibiOriginOf(sequence, query, keys()).gap;
    RowResult result = FinishRow(total.max, total.sum,
                                 arguments.sinks ? Load<float>(arguments.sinks + head) : kNoScore);
    if (arguments.value_scales) result.factor *= Load<float>(arguments.value_scales + item.kv_head);
    AwaitLoads();
    if (leads) Store(arguments.lse + vector(), result.lse);
    T* out = static_cast<T*>(arguments.out) + vector() * arguments.value_dim;
    for_each_four([&](int column, Floats values) {
      StoreColumns<Ragged>(out, column, arguments.value_dim, values * result.factor);
    });
  }

  // The same for a result over the item's keys, which may be one split.
  template <typename T, bool Ragged, typename ForEachFour>
  ATTND_DEVICE void Write(Total total, bool leads, ForEachFour for_each_four) const {
    if (item.splits == 1 && !shared()) return WriteWhole<T, Ragged>(total, leads, for_each_four);
    if (!present) return;
    const int64_t own = partial_row(item.split);
    if (leads) Store(arguments.partials.states + own, BitCast<HalfChunk>(total));
    float* output = arguments.partials.outputs + own * gpu::PartialPitch(arguments);
    for_each_four([&](int column, Floats values) {
      StoreColumns<false>(output, column, gpu::PartialPitch(arguments), values);
    });
  }

  const gpu::Arguments& arguments;
  const Sequence& sequence;
  const WorkItem& item;
  const bool present;
  const int32_t index;
  const int32_t query;
  const int32_t head;
};

}  // namespace attnd::mi300x
