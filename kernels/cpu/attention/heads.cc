#include "kernels/cpu/attention/heads.h"

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/api/elements.h"

namespace attnd::cpu {

void MakeHeads(const MicroKernels& micro, const Problem& problem, const FusedLayer& layer,
               int64_t token, const void* joined, const SplitHeads& to) {
  const DType dtype = problem.dtype;
  const HeadRules rules = layer.heads;
  const int32_t position = rules.rotary == nullptr ? 0 : layer.positions[token];
  const void* from = ElementAt(dtype, joined, token * layer.qkv.projection.outputs);

  const auto copy = [&](void* tensor, int64_t elements) {
    std::memcpy(ElementAt(dtype, tensor, token * elements), from, elements * SizeOf(dtype));
    from = ElementAt(dtype, from, elements);
  };
  const auto make = [&](void* tensor, int64_t heads, const float* norm) {
    const int32_t dim = problem.key_dim;
    if (norm == nullptr && rules.rotary == nullptr) return copy(tensor, heads * dim);
    std::array<float, kMaxHeadDim> floats;
    std::array<float, kMaxHeadDim> rotated;
    for (int64_t head = 0; head < heads; ++head, from = ElementAt(dtype, from, dim)) {
      micro.widen(dtype, from, dim, floats.data());
      if (norm != nullptr) {
        const float squares =
            std::transform_reduce(floats.data(), floats.data() + dim, floats.data(), 0.0F);
        const float factor = 1 / std::sqrt(squares / dim + rules.norm_epsilon);
        for (int32_t d = 0; d < dim; ++d) floats[d] = floats[d] * factor * norm[d];
      }
      const auto normed = [&](int32_t d) { return floats[d]; };
      for (int32_t d = 0; d < dim; ++d) rotated[d] = rules.Rotated(normed, d, position);
      micro.narrow(dtype, rotated.data(), dim,
                   ElementAt(dtype, tensor, (token * heads + head) * dim));
    }
  };
  make(to.q, problem.q_heads, rules.q_norm);
  make(to.k, problem.kv_heads, rules.k_norm);
  copy(to.v, int64_t{problem.kv_heads} * problem.value_dim);
}

}  // namespace attnd::cpu
