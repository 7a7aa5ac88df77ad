#include "kernels/cpu/attention/store.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>

#include "kernels/api/elements.h"
#include "kernels/api/rules/scales.h"
#include "kernels/cpu/attention/head_pages.h"

namespace attnd::cpu {
namespace {

// Quantizes `floats` with a scale of their own, and returns it.
float QuantizeAlone(const MicroKernels& micro, DType type, std::span<const float> floats,
                    void* to) {
  // Magnitudes are compared by their bits, which puts NaN above all others.
  int32_t largest = 0;
  for (const float x : floats) largest = std::max(largest, std::bit_cast<int32_t>(x) & 0x7fffffff);
  const float scale = TokenScaleOf(type, std::bit_cast<float>(largest));
  micro.quantize(type, floats.data(), static_cast<int>(floats.size()), scale, to);
  return scale;
}

void MakeRecord(const MicroKernels& micro, std::span<const float> floats, MlaRecord& record) {
  for (int first = 0; first < MlaRecord::kLatent; first += MlaRecord::kGroup) {
    record.scales[first / MlaRecord::kGroup] = QuantizeAlone(
        micro, DType::kFp8, floats.subspan(first, MlaRecord::kGroup), &record.latent[first]);
  }
  micro.narrow(DType::kBF16, &floats[MlaRecord::kLatent], MlaRecord::kRotary, record.rotary);
}

}  // namespace

void StoreToken(const MicroKernels& micro, const Problem& problem, const Tensors& tensors,
                int64_t token) {
  const Slot& slot = tensors.slots[token];
  if (slot.index < 0) return;
  const DType given = problem.dtype;
  const DType stored = problem.kv_dtype();
  const auto store = [&](bool keys) {
    const int32_t dim = keys ? problem.key_dim : problem.value_dim;
    const int32_t bytes = keys ? problem.key_bytes() : problem.value_bytes();
    std::array<float, kMaxHeadDim> widened;
    const std::span floats(widened.data(), dim);
    for (int32_t head = 0; head < problem.kv_heads; ++head) {
      const void* from =
          ElementAt(given, keys ? tensors.k : tensors.v, (token * problem.kv_heads + head) * dim);
      const HeadPages pages = HeadPagesOf(problem, tensors, slot.cache, head);
      const int64_t vector = pages.layout.VectorOf(slot, pages.head);
      void* to = (keys ? pages.k : pages.v) + vector * bytes;
      if (!problem.quantized) {
        std::memcpy(to, from, bytes);
        continue;
      }
      micro.widen(given, from, dim, floats.data());
      if (problem.scaling == Scaling::kFixed) {
        micro.quantize(stored, floats.data(), dim,
                       (keys ? problem.key_scales : problem.value_scales)[head], to);
      } else if (problem.scaling == Scaling::kByToken) {
        (keys ? pages.k_scales : pages.v_scales)[vector] = QuantizeAlone(micro, stored, floats, to);
      } else {
        MakeRecord(micro, floats, *static_cast<MlaRecord*>(to));
      }
    }
  };
  store(true);
  if (!problem.v_in_k) store(false);
}

}  // namespace attnd::cpu
