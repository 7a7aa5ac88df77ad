// Where one KV head lies in a cache, whether or not the cache keeps its heads apart.
#pragma once

#include <cstdint>

#include "kernels/api/problem.h"
#include "kernels/api/rules/paging.h"

namespace attnd::cpu {

// `layout` counts the vectors of `head` from `k` and from `v`.
struct HeadPages {
  char* k;
  char* v;
  KeyLayout layout;
  int32_t head;
};

// A head that is stored separately is treated as a cache of one head.
inline HeadPages HeadPagesOf(const Problem& problem, const Tensors& tensors, int64_t cache,
                             int32_t head) {
  const int64_t stride = tensors.head_strides.empty() ? 0 : tensors.head_strides[cache];
  return {.k = static_cast<char*>(tensors.caches[cache].k) + head * stride,
          .v = static_cast<char*>(tensors.caches[cache].v) + head * stride,
          .layout = {tensors.pages ? tensors.pages->data() : nullptr, problem.page_size,
                     stride == 0 ? problem.kv_heads : 1},
          .head = stride == 0 ? head : 0};
}

}  // namespace attnd::cpu
