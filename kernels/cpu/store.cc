#include "kernels/cpu/store.h"

#include <cstring>

#include "kernels/api/elements.h"
#include "kernels/api/paging.h"

namespace attnd::cpu {

void StoreTokens(const Problem& problem, const Tensors& tensors, int64_t first, int64_t count) {
  const KeyLayout layout{.page_size = problem.page_size, .kv_heads = problem.kv_heads};
  const DType given = problem.dtype;
  const DType stored = problem.kv_dtype();
  for (int64_t token = first; token < first + count; ++token) {
    const Slot& slot = tensors.slots[token];
    if (slot.index < 0) continue;
    for (int32_t head = 0; head < problem.kv_heads; ++head) {
      const auto store = [&](const void* tokens, void* pages, int32_t dim,
                             const std::vector<float>& scales) {
        const void* from = ElementAt(given, tokens, (token * problem.kv_heads + head) * dim);
        void* to = ElementAt(stored, pages, layout.VectorOf(slot, head) * dim);
        if (stored == given) {
          std::memcpy(to, from, int64_t{dim} * SizeOf(stored));
          return;
        }
        const float scale = scales[head];
        for (int d = 0; d < dim; ++d)
          StoreElement(stored, to, d, LoadElement(given, from, d) / scale);
      };
      const CacheLayer& cache = tensors.caches[slot.cache];
      store(tensors.k, cache.k, problem.key_dim, problem.key_scales);
      if (!problem.v_in_k) store(tensors.v, cache.v, problem.value_dim, problem.value_scales);
    }
  }
}

}  // namespace attnd::cpu
