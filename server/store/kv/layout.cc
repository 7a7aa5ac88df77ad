#include "server/store/kv/layout.h"

#include <algorithm>
#include <span>

#include "kernels/api/plan.h"
#include "kernels/api/rules/head_homes.h"
#include "server/base/errors.h"

namespace attnd::store {
namespace {

constexpr int64_t kAlignment = 256;
constexpr double kMostBytes = 0x1p50;

// In floating point, where the product cannot overflow.
double RoughBytes(const PoolSpec& spec) {
  double bytes = 0;
  for (const GroupSpec& group : spec.groups) {
    bytes += static_cast<double>(group.layers.size()) * group.pages * group.page_size *
             group.kv_heads * (group.key_dim + (group.v_in_k ? 0 : group.value_dim));
  }
  return bytes * SizeOf(spec.dtype);
}

// Lays the last group out again in the same bytes, with each head's layers together.
void PartHeads(const GroupSpec& group, int32_t homes, Layout& layout) {
  const std::span layers = std::span(layout.layers).last(group.layers.size());
  const int64_t start = layers.front().k_offset;
  const int64_t k_bytes = layout.page_bytes.back().k / group.kv_heads * group.pages;
  const int64_t both = k_bytes + layout.page_bytes.back().v / group.kv_heads * group.pages;
  for (Layer& layer : layers) {
    layer.k_offset = start + layer.rank * both;
    layer.v_offset = layer.k_offset + (group.v_in_k ? 0 : k_bytes);
    layer.head_stride = std::ssize(layers) * both;
  }
  AddHeadSegments(group.kv_heads, homes, start, layers.front().head_stride, layout.segments);
}

}  // namespace

absl::StatusOr<Layout> Layout::Of(const PoolSpec& spec, int32_t homes) {
  if (const double bytes = RoughBytes(spec); bytes > kMostBytes) {
    return Exhausted("the pool would have ", bytes, " bytes, which no device holds");
  }
  Layout layout;
  for (int32_t index = 0; index < std::ssize(spec.groups); ++index) {
    const GroupSpec& group = spec.groups[index];
    const int64_t column = int64_t{group.page_size} * group.kv_heads * SizeOf(spec.dtype);
    const PageBytes page{column * group.key_dim, group.v_in_k ? 0 : column * group.value_dim};
    layout.page_bytes.push_back(page);
    const int64_t k_bytes = RoundUp(page.k * group.pages, kAlignment);
    for (int32_t rank = 0; rank < std::ssize(group.layers); ++rank) {
      layout.layers.push_back({.number = group.layers[rank],
                               .group = index,
                               .rank = rank,
                               .index = static_cast<int32_t>(layout.layers.size()),
                               .k_offset = layout.bytes,
                               .v_offset = layout.bytes + (group.v_in_k ? 0 : k_bytes)});
      layout.bytes += k_bytes + RoundUp(page.v * group.pages, kAlignment);
    }
    if (homes > 1) PartHeads(group, homes, layout);
  }
  std::ranges::sort(layout.layers, {}, &Layer::number);
  return layout;
}

absl::StatusOr<const Layer*> Layout::Find(int64_t number) const {
  const auto found = std::ranges::lower_bound(layers, number, {}, &Layer::number);
  if (found != layers.end() && found->number == number) return &*found;
  return Invalid("layer is ", number, ", but must be one of the pool's ", layers.size(),
                 " layers, which run from ", layers.front().number, " to ", layers.back().number);
}

}  // namespace attnd::store
