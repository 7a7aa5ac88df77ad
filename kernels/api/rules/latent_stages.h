// The stages of a LatentLayer, and the memory that lies between them.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/api/operation.h"
#include "kernels/api/rules/head_parts.h"

namespace attnd {

// What a layer's Problem does not say.
struct LatentSizes {
  int32_t query_latent = 0;  // 0 when q has none.
  int32_t plain_dim = 1;
  int32_t output_dim = 1;

  static LatentSizes Of(const LatentLayer& layer);

  // The elements of one token's q before k_up, and of its outputs of LatentLayer::down.
  int64_t QueryWidth(const Problem& problem) const;
  int64_t DownWidth(const Problem& problem) const;
  // Projections with as much arithmetic and as large a weight as the products with k_up and v_up.
  std::array<Projection, 2> HeadProjections(const Problem& problem) const;
  // The memory of LatentStages.
  int64_t StageBytes(const Problem& problem) const;

  bool operator==(const LatentSizes&) const = default;
};

// The members are in the order in which a device fills or runs them. Later results take the place
// of those that are no longer needed.
struct LatentStages {
  // `memory` has StageBytes, and is aligned to 16 bytes.
  LatentStages(const Problem& problem, const LatentLayer& layer, void* memory);

  // Sets q, k, v and out.
  void LendTo(Tensors& tensors) const;
  // The inputs of q_up.
  const void* normed_query() const { return query_latent.parts[0].to.data; }

  void* down = nullptr;  // The outputs of LatentLayer::down.
  // These two are only for a layer that has q_up: what makes its inputs, and its outputs.
  HeadParts query_latent;
  void* query = nullptr;
  HeadParts key_and_rotary;  // Makes k, and the rotary part of each head of q.
  HeadProduct absorb;        // Makes the rest of q.
  HeadProduct expand;        // From attention's result to the inputs of LatentLayer::out.

  // All that projections and attention write lies within so many bytes from `down`.
  int64_t written_bytes = 0;
};

}  // namespace attnd
