// What a call asks of a device: attention, a projection, a fused layer, or Select.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <variant>

#include "absl/container/inlined_vector.h"
#include "kernels/api/rules/latent_stages.h"
#include "server/engine/planning/plan_cache.h"
#include "server/engine/planning/projector.h"
#include "server/engine/planning/route.h"

namespace attnd::engine {

struct AttentionWork {
  const Problem* problem;  // Borrowed, and never null.
  Tensors tensors;
  Route route;
  // From Worker::Plan, for this route and a problem of the same shape. With them, the worker looks
  // up no plan. A launch that several calls share is planned anew.
  std::optional<Plans> plans;
};

// A weight and its bias on the host, which are packed for one call.
struct InlineWeight {
  const void* weight = nullptr;
  const void* bias = nullptr;  // May be null.
};
using WeightOperand = std::variant<const Weight*, InlineWeight>;

struct ProjectionWork {
  std::shared_ptr<const PlannedProjection> planned;
  WeightOperand weight;
  TokenRows rows;
};

// A projection with a weight that the device holds.
struct ResidentProjection {
  std::shared_ptr<const PlannedProjection> planned;
  const Weight* weight = nullptr;

  BoundProjection Bind() const { return planned->With(weight); }
};

// What only a fused MLA layer has. See LatentLayer.
struct LatentProjections {
  LatentSizes sizes;
  const void* k_up = nullptr;
  const void* v_up = nullptr;

  bool operator==(const LatentProjections&) const = default;
};

// What surrounds attention in a fused layer. See FusedLayer.
struct LayerProjections {
  // In the order in which they run: that of q, k and v, any from q's latent, and the output's.
  absl::InlinedVector<ResidentProjection, 3> resident;
  TokenRows rows;
  HeadRules heads;
  std::span<const int32_t> positions;
  std::optional<LatentProjections> latent;

  const Projection& first() const { return resident.front().planned->projection; }
  const Projection& last() const { return resident.back().planned->projection; }
  // All its products, with those by head as the projections that cost as much.
  absl::InlinedVector<Projection, 5> Products(const Problem& problem) const;
  // The operation borrows this and both arguments. `callers` takes the place of `rows`.
  Operation Around(const AttentionOp& attention, std::span<const TokenRows> callers) const;
};

struct FusedWork {
  AttentionWork attention;  // Its tensors have no q, k, v, out or lse.
  LayerProjections projections;
};

// The size of Select's result.
inline int64_t SelectedBytes(const Problem& problem, const Selector& selector) {
  const KeyLists lists = selector.ListsFor(problem);
  return problem.query_rows() * lists.heads * lists.entries * int64_t{sizeof(int32_t)};
}

// Select needs no kernel choice and no plan, so its work is the operation itself.
using Work = std::variant<AttentionWork, ProjectionWork, FusedWork, SelectOp>;

}  // namespace attnd::engine
