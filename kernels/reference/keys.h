// The reference's own rules for which keys a query sees, and for reading them.
#pragma once

#include <cstdint>

#include "kernels/api/elements.h"
#include "kernels/api/problem.h"

namespace attnd::reference {

// By position and by the mask. Lists are not considered.
bool IsVisible(const Problem& problem, const Tensors& tensors, const Sequence& sequence, int query,
               int key);

// One key's vector of K or V.
struct Vector {
  DType type;
  const void* data;
  double scale;
  bool is_record = false;

  double operator[](int d) const {
    if (!is_record) return scale * LoadElement(type, data, d);
    const auto& record = *static_cast<const MlaRecord*>(data);
    if (d >= MlaRecord::kLatent) {
      return LoadElement(DType::kBF16, record.rotary, d - MlaRecord::kLatent);
    }
    return double{record.scales[d / MlaRecord::kGroup]} * FromFp8(record.latent[d]);
  }
};

enum class Side : uint8_t { kKey, kValue };

// `head` is a query head.
Vector VectorOf(const Problem& problem, const Tensors& tensors, const Sequence& sequence, int key,
                int head, Side side);

}  // namespace attnd::reference
