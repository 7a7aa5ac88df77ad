// How a HeadProduct is cut for a GPU's blocks.
#pragma once

#include <cstdint>

#include "kernels/api/plan.h"
#include "kernels/api/rules/head_parts.h"

namespace attnd::gpu {

// Tiles that read the same x come together, and then those that read the same head's matrix.
template <int Tokens, int Outputs>
struct HeadTile {
  static ATTND_SHARED int64_t CountOf(const HeadProduct& product) {
    return int64_t{product.heads} * CeilDiv(product.tokens, Tokens) *
           CeilDiv(product.outputs, Outputs);
  }

  // There are fewer than 2^32, as their outputs fit the device's memory.
  ATTND_SHARED HeadTile(const HeadProduct& product, uint32_t index) {
    const uint32_t across = CeilDiv(product.outputs, Outputs);
    const uint32_t down = CeilDiv(product.tokens, Tokens);
    first_output = index % across * Outputs;
    first_token = index / across % down * Tokens;
    head = index / across / down;
  }

  ATTND_SHARED int64_t WeightOffset(const HeadProduct& product, int32_t output) const {
    return (int64_t{head} * product.outputs + output) * product.inputs;
  }

  int32_t first_output;
  int32_t first_token;
  int32_t head;
};

}  // namespace attnd::gpu
