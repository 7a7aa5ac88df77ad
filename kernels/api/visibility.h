// Which keys a query sees. The scheduler and every fast kernel share this rule; the reference keeps
// its own copy, so that it can catch a mistake here.
#pragma once

#include <cstdint>

#include "kernels/api/problem.h"
#include "kernels/base/host_device.h"

namespace attnd {

template <typename T>
ATTND_SHARED T Clamp(T value, T low, T high) {
  return value < low ? low : (value > high ? high : value);
}

// Keys [begin, end), counted from a sequence's first key.
struct KeyRange {
  int32_t begin = 0;
  int32_t end = 0;

  ATTND_SHARED int32_t size() const { return end - begin; }
  ATTND_SHARED KeyRange Within(KeyRange outer) const {
    return {Clamp(begin, outer.begin, outer.end), Clamp(end, outer.begin, outer.end)};
  }
};

// The index that a key standing at `query`'s own position would have. It may lie outside the keys.
ATTND_SHARED int64_t DiagonalOf(const Sequence& sequence, int32_t query) {
  return sequence.query_position + query - sequence.key_position;
}

// PositionRules in a form that can be copied to a device.
class Visibility {
 public:
  explicit Visibility(const PositionRules& rules)
      : left_(Bounded(rules.window_left.value_or(kFar))),
        right_(rules.causal ? 0 : Bounded(rules.window_right.value_or(kFar))),
        chunk_(Bounded(rules.chunk.value_or(0))) {}

  // Each rule leaves an interval around the query's position, so together they leave one too.
  ATTND_SHARED KeyRange KeysOf(const Sequence& sequence, int32_t query) const {
    int64_t left = left_;
    int64_t right = right_;
    if (chunk_ != 0) {
      int64_t before = (sequence.query_position + query) % chunk_;
      if (before < 0) before += chunk_;
      const int64_t after = chunk_ - 1 - before;
      left = before < left ? before : left;
      right = after < right ? after : right;
    }
    const int64_t diagonal = DiagonalOf(sequence, query);
    return {static_cast<int32_t>(Clamp<int64_t>(diagonal - left, 0, sequence.keys)),
            static_cast<int32_t>(Clamp<int64_t>(diagonal + right + 1, 0, sequence.keys))};
  }

  // The keys that queries [first, first + count) see. Every key in the range is seen by at least
  // one of them, so a kernel that reads no other key never meets a slot that may hold NaN.
  ATTND_SHARED KeyRange KeysOf(const Sequence& sequence, int32_t first, int32_t count) const {
    return {KeysOf(sequence, first).begin, KeysOf(sequence, first + count - 1).end};
  }

 private:
  // Farther than any two positions lie apart.
  static constexpr int64_t kFar = 4 * kMaxPosition;
  static int64_t Bounded(int64_t distance) { return distance < kFar ? distance : kFar; }

  int64_t left_;
  int64_t right_;
  int64_t chunk_;  // 0 when off.
};

// The first key that a sequence's mask covers.
ATTND_SHARED int32_t FirstMaskedKey(const Sequence& sequence) {
  return sequence.keys - sequence.mask_keys;
}

// `key` must be one of the sequence's keys.
ATTND_SHARED bool MaskHides(const Sequence& sequence, const uint8_t* masks, int32_t query,
                            int32_t key) {
  const int32_t column = key - FirstMaskedKey(sequence);
  return column >= 0 &&
         masks[sequence.mask_offset + int64_t{query} * sequence.mask_keys + column] == 0;
}

}  // namespace attnd
