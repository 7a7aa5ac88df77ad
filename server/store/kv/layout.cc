#include "server/store/kv/layout.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "kernels/api/plan.h"
#include "kernels/api/rules/head_homes.h"
#include "server/base/errors.h"

namespace attnd::store {
namespace {

constexpr int64_t kAlignment = 256;
constexpr double kMostBytes = 0x1p50;

PageBytes PageBytesOf(const PoolSpec& spec, const GroupSpec& group) {
  const int64_t vectors = int64_t{group.page_size} * group.kv_heads;
  if (group.scaling == Scaling::kMlaRecord) return {vectors * int64_t{sizeof(MlaRecord)}};
  const int64_t element = SizeOf(spec.TypeOf(group));
  const int64_t scale = group.scaling == Scaling::kByToken ? sizeof(float) : 0;
  const int64_t values = group.v_in_k ? 0 : vectors;
  return {vectors * group.key_dim * element, values * group.value_dim * element, vectors * scale,
          values * scale};
}

// In floating point, where the product cannot overflow.
double RoughBytes(const PoolSpec& spec) {
  double bytes = 0;
  for (const GroupSpec& group : spec.groups) {
    const PageBytes page = PageBytesOf(spec, group);
    bytes += static_cast<double>(group.layers.size()) * group.pages *
             std::accumulate(page.begin(), page.end(), 0.0);
  }
  return bytes;
}

// One head's share of a part, in all pages of a layer. It is padded, so that scales can follow.
int64_t HeadBytes(const GroupSpec& group, int64_t page_bytes) {
  return RoundUp<int64_t>(page_bytes / group.kv_heads * group.pages, alignof(float));
}

// Lays the last group out again in the same bytes, with each head's layers together.
void PartHeads(const GroupSpec& group, int32_t homes, Layout& layout) {
  const std::span layers = std::span(layout.layers).last(group.layers.size());
  const PageBytes& page = layout.page_bytes.back();
  const int64_t start = layers.front().offsets[kKeys].value_or(0);
  int64_t stride = 0;
  for (Layer& layer : layers) {
    for (const Part part : kParts) {
      if (page[part] > 0) layer.offsets[part] = start + stride;
      stride += HeadBytes(group, page[part]);
    }
  }
  for (Layer& layer : layers) layer.head_stride = stride;
  AddHeadSegments(group.kv_heads, homes, start, stride, layout.segments);
}

}  // namespace

CacheLayer Layer::In(void* memory) const {
  const auto find = [&](Part part, void* otherwise) -> void* {
    const std::optional<int64_t> offset = offsets[part];
    return offset ? static_cast<char*>(memory) + *offset : otherwise;
  };
  void* const k = find(kKeys, nullptr);
  void* const k_scales = find(kKeyScales, nullptr);
  return {k, find(kValues, k), static_cast<float*>(k_scales),
          static_cast<float*>(find(kValueScales, k_scales))};
}

absl::StatusOr<Layout> Layout::Of(const PoolSpec& spec, int32_t homes) {
  if (const double bytes = RoughBytes(spec); bytes > kMostBytes) {
    return Exhausted("the pool would have ", bytes, " bytes, which no device holds");
  }
  Layout layout;
  for (int32_t index = 0; index < std::ssize(spec.groups); ++index) {
    const GroupSpec& group = spec.groups[index];
    const PageBytes page = layout.page_bytes.emplace_back(PageBytesOf(spec, group));
    for (int32_t rank = 0; rank < std::ssize(group.layers); ++rank) {
      Layer layer{.number = group.layers[rank],
                  .group = index,
                  .rank = rank,
                  .index = static_cast<int32_t>(layout.layers.size())};
      for (const Part part : kParts) {
        if (page[part] > 0) layer.offsets[part] = layout.bytes;
        layout.bytes += RoundUp(group.kv_heads * HeadBytes(group, page[part]), kAlignment);
      }
      layout.layers.push_back(layer);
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
