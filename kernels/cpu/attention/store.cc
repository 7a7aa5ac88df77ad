#include "kernels/cpu/attention/store.h"

#include <array>
#include <cstring>

#include "kernels/api/elements.h"
#include "kernels/cpu/attention/head_pages.h"

namespace attnd::cpu {

void StoreToken(const MicroKernels& micro, const Problem& problem, const Tensors& tensors,
                int64_t token) {
  const Slot& slot = tensors.slots[token];
  if (slot.index < 0) return;
  const DType given = problem.dtype;
  const DType stored = problem.kv_dtype();
  const auto store = [&](const void* tokens, char* HeadPages::* half, int32_t dim,
                         const std::vector<float>& scales) {
    std::array<float, kMaxHeadDim> floats;
    for (int32_t head = 0; head < problem.kv_heads; ++head) {
      const void* from = ElementAt(given, tokens, (token * problem.kv_heads + head) * dim);
      const HeadPages pages = HeadPagesOf(problem, tensors, slot.cache, head);
      void* to = pages.*half + pages.layout.VectorOf(slot, pages.head) * dim * SizeOf(stored);
      if (problem.quantized) {
        micro.widen(given, from, dim, floats.data());
        micro.quantize(stored, floats.data(), dim, scales[head], to);
      } else {
        std::memcpy(to, from, int64_t{dim} * SizeOf(stored));
      }
    }
  };
  store(tensors.k, &HeadPages::k, problem.key_dim, problem.key_scales);
  if (!problem.v_in_k) store(tensors.v, &HeadPages::v, problem.value_dim, problem.value_scales);
}

}  // namespace attnd::cpu
