// The operations that a device computes. An operation borrows all that it points to, and none of
// its own pointers is null.
#pragma once

#include <optional>
#include <span>
#include <variant>

#include "kernels/api/heads.h"
#include "kernels/api/kernel.h"
#include "kernels/api/memory_manager.h"
#include "kernels/api/select.h"

namespace attnd {

// A kernel of the device, and a plan made with its TilingFor.
struct Pass {
  const Kernel* kernel;
  const Plan* plan;
};

// A kernel and a weight of the device, and a plan made with one of the kernel's shapes.
struct BoundProjection {
  Projection projection;
  const ProjectionKernel* kernel;
  const ProjectionPlan* plan;
  const Weight* weight;
};

// What surrounds attention in a fused layer. Its tokens are the problem's query rows, of which
// there is at least one, and each has a slot.
struct FusedLayer {
  BoundProjection qkv;  // A token's outputs are all its heads of q, then of k, then of v.
  HeadRules heads;
  std::span<const int32_t> positions;  // On the host: each token's row of HeadRules::rotary.
  BoundProjection out;                 // Its inputs are a token's attention outputs.
  std::span<const TokenRows> rows;     // x goes into `qkv`, and y comes from `out`.
};

// What surrounds attention in a fused MLA layer, whose problem has v_in_k and one KV head. With
// L = value_dim, a key is a latent of L and then R = key_dim - L rotary elements. Its tokens are as
// in FusedLayer. Each stage's result is rounded to the problem's type.
struct LatentLayer {
  // A token's outputs are q's latent, or with no `q_up` q itself, and then its key.
  BoundProjection down;
  // From q's latent to q, each of whose heads is plain_dim elements and then R rotary ones.
  std::optional<BoundProjection> q_up;
  // Here q_norm is for q's latent, k_norm is for the key's, and the last R elements are rotated.
  HeadRules heads;
  std::span<const int32_t> positions;
  // Each head's matrices, in the problem's type and the device's own memory.
  const void* k_up = nullptr;  // [q_heads, L, plain_dim]: takes a head of q into the latent.
  const void* v_up = nullptr;  // [q_heads, output_dim, L]: takes attention's result out of it.
  int32_t plain_dim = 1;
  int32_t output_dim = 1;
  BoundProjection out;  // Its inputs are q_heads * output_dim.
  std::span<const TokenRows> rows;
};

// Stores the new tokens and runs the passes. Together the passes cover each sequence that has
// queries once. With no passes, the operation only stores.
struct AttentionOp {
  const Problem* problem;
  Tensors tensors;
  std::span<const Pass> passes;
};

// One caller's rows of q, k, v, out and lse, in the device's own memory.
struct AttentionRows {
  const void* q = nullptr;
  const void* k = nullptr;
  const void* v = nullptr;
  void* out = nullptr;
  float* lse = nullptr;  // Null if the caller does not want it.
  TensorBytes bytes;
};

// Attention for several callers. The device gathers q, k and v from `callers`, in order, and
// scatters out and lse to them. It ignores those five in `attention.tensors`. The problem has no
// lists and no bias.
struct GatheredAttentionOp {
  AttentionOp attention;
  std::span<const AttentionRows> callers;
};

// The projection's tokens are those of `rows`, in order.
struct ProjectionOp {
  BoundProjection bound;
  std::span<const TokenRows> rows;
};

// Attention, with q, k and v made from the layer's inputs and `out` projected to its outputs. The
// problem is paged and has no v_in_k, and the q, k, v, out and lse of its tensors are null.
struct FusedLayerOp {
  AttentionOp attention;
  FusedLayer layer;
};

// The same for MLA.
struct LatentLayerOp {
  AttentionOp attention;
  LatentLayer layer;
};

// Stores the new index keys and selects. It needs no plan.
struct SelectOp {
  const Problem* problem;
  Tensors tensors;
  Selector selector;
  SelectTensors own;
};

using Operation = std::variant<AttentionOp, GatheredAttentionOp, ProjectionOp, FusedLayerOp,
                               LatentLayerOp, SelectOp>;

}  // namespace attnd
