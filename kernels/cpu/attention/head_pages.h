// Where one KV head lies in a cache, whether or not the cache keeps its heads apart.
#pragma once

#include <cstdint>

#include "kernels/api/problem.h"
#include "kernels/api/rules/paging.h"

namespace attnd::cpu {

// `layout` counts the vectors of `head` from `k` and from `v`, and likewise their scales.
struct HeadPages {
  char* k;
  char* v;
  float* k_scales;  // Null unless the cache is scaled by token.
  float* v_scales;
  KeyLayout layout;
  int32_t head;
};

// A head that is stored separately is treated as a cache of one head.
inline HeadPages HeadPagesOf(const Problem& problem, const Tensors& tensors, int64_t cache,
                             int32_t head) {
  const int64_t stride = tensors.head_strides.empty() ? 0 : tensors.head_strides[cache];
  const CacheLayer& layer = tensors.caches[cache];
  const auto scales = [&](float* first) {
    return first == nullptr
               ? nullptr
               : reinterpret_cast<float*>(reinterpret_cast<char*>(first) + head * stride);
  };
  return {.k = static_cast<char*>(layer.k) + head * stride,
          .v = static_cast<char*>(layer.v) + head * stride,
          .k_scales = scales(layer.k_scales),
          .v_scales = scales(layer.v_scales),
          .layout = {tensors.pages ? tensors.pages->data() : nullptr, problem.page_size,
                     stride == 0 ? problem.kv_heads : 1},
          .head = stride == 0 ? head : 0};
}

}  // namespace attnd::cpu
