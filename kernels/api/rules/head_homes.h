// Which memory holds each KV head of a pool. Pools are laid out and plans are made by this one
// rule.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "kernels/api/backend.h"

namespace attnd {

// KV heads [begin, end), each of which lies evenly in all of `homes`.
struct HeadRange {
  int32_t begin = 0;
  int32_t end = 0;
  Homes homes;

  bool Contains(int32_t head) const { return head >= begin && head < end; }
};

// Every home gets equally many whole heads, and each head that is left over is spread over as few
// homes as keeps them level. All sequences have all heads, so any batch loads the homes equally.
inline std::vector<HeadRange> DivideHeads(int32_t kv_heads, int32_t homes) {
  std::vector<HeadRange> ranges;
  int32_t next = 0;
  const auto divide = [&](int32_t heads, int32_t parts) {
    for (int32_t part = 0; part < parts && heads > 0; ++part, next += heads / parts) {
      ranges.push_back({next, next + heads / parts, {part * (homes / parts), homes / parts}});
    }
  };
  const int32_t left_over = kv_heads % homes;
  divide(kv_heads - left_over, homes);
  divide(left_over, std::gcd(left_over, homes));
  return ranges;
}

// Adds the segments of heads that lie `head_stride` bytes apart, from `offset` on.
inline void AddHeadSegments(int32_t kv_heads, int32_t homes, int64_t offset, int64_t head_stride,
                            std::vector<Segment>& segments) {
  for (const HeadRange& heads : DivideHeads(kv_heads, homes)) {
    segments.push_back(
        {offset + heads.begin * head_stride, (heads.end - heads.begin) * head_stride, heads.homes});
  }
}

}  // namespace attnd
