// The kernel between a fused layer's first projection and its attention.
#pragma once

#include <cstdint>

#include "kernels/api/dtype.h"
#include "kernels/api/heads.h"
#include "kernels/gpu/kernels/vendor.h"

namespace attnd::gpu {

// Passed by value. All tensors are dense and in the device's memory.
struct HeadSplit {
  const void* qkv;           // A token's heads of q, then of k, then of v.
  void* q;                   // [tokens, q_heads, key_dim]
  void* k;                   // [tokens, kv_heads, key_dim]
  void* v;                   // [tokens, kv_heads, value_dim]
  const int32_t* positions;  // [tokens]. Null without HeadRules::rotary.
  HeadRules rules;
  DType dtype;
  int32_t tokens;  // At least one.
  int32_t q_heads;
  int32_t kv_heads;
  int32_t key_dim;
  int32_t value_dim;
};

// Writes q, k and v, with the rules applied to q and k.
Error LaunchSplitHeads(const HeadSplit& split, StreamHandle stream);

}  // namespace attnd::gpu
