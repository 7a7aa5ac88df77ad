#include "kernels/cpu/latent/parts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/api/elements.h"
#include "kernels/api/problem.h"

namespace attnd::cpu {
namespace {

// q's latent may be wider than any head, so it is read twice, in pieces.
void NormPart(const MicroKernels& micro, const HeadParts& all, const HeadPart& part,
              const void* from, void* to) {
  std::array<float, kMaxHeadDim> floats;
  const auto widen = [&](int32_t first) {
    const int32_t count = std::min(kMaxHeadDim, part.width - first);
    micro.widen(all.dtype, ElementAt(all.dtype, from, first), count, floats.data());
    return count;
  };
  double squares = 0;
  for (int32_t first = 0; first < part.width; first += kMaxHeadDim) {
    squares +=
        std::transform_reduce(floats.data(), floats.data() + widen(first), floats.data(), 0.0F);
  }
  const auto factor =
      static_cast<float>(1 / std::sqrt(squares / part.width + all.rules.norm_epsilon));
  for (int32_t first = 0; first < part.width; first += kMaxHeadDim) {
    const int32_t count = widen(first);
    for (int32_t d = 0; d < count; ++d) floats[d] = floats[d] * factor * part.norm[first + d];
    micro.narrow(all.dtype, floats.data(), count, ElementAt(all.dtype, to, first));
  }
}

void RotatePart(const MicroKernels& micro, const HeadParts& all, int32_t width, int32_t position,
                const void* from, void* to) {
  std::array<float, kMaxHeadDim> floats;
  std::array<float, kMaxHeadDim> rotated;
  micro.widen(all.dtype, from, width, floats.data());
  const auto element = [&](int32_t d) { return floats[d]; };
  for (int32_t d = 0; d < width; ++d) rotated[d] = all.rules.Rotated(element, d, position);
  micro.narrow(all.dtype, rotated.data(), width, to);
}

}  // namespace

void MakeParts(const MicroKernels& micro, const HeadParts& all, std::span<const int32_t> positions,
               int64_t token) {
  for (const HeadPart& part : all.parts) {
    for (int32_t head = 0; head < part.heads; ++head) {
      const void* from = ElementAt(all.dtype, part.from.data, part.from.OffsetOf(token, head));
      void* to = ElementAt(all.dtype, part.to.data, part.to.OffsetOf(token, head));
      if (part.norm != nullptr) {
        NormPart(micro, all, part, from, to);
      } else if (part.rotates) {
        RotatePart(micro, all, part.width, positions[token], from, to);
      } else {
        std::memcpy(to, from, int64_t{part.width} * SizeOf(all.dtype));
      }
    }
  }
}

}  // namespace attnd::cpu
