#include "server/engine/queue/work.h"

namespace attnd::engine {

absl::InlinedVector<Projection, 5> LayerProjections::Products(const Problem& problem) const {
  absl::InlinedVector<Projection, 5> products;
  for (const ResidentProjection& each : resident) products.push_back(each.planned->projection);
  if (!latent) return products;
  for (const Projection& each : latent->sizes.HeadProjections(problem)) products.push_back(each);
  return products;
}

Operation LayerProjections::Around(const AttentionOp& attention,
                                   std::span<const TokenRows> callers) const {
  const BoundProjection into = resident.front().Bind();
  const BoundProjection out = resident.back().Bind();
  if (!latent) return FusedLayerOp{attention, {into, heads, positions, out, callers}};
  LatentLayer layer{.down = into,
                    .heads = heads,
                    .positions = positions,
                    .k_up = latent->k_up,
                    .v_up = latent->v_up,
                    .plain_dim = latent->sizes.plain_dim,
                    .output_dim = latent->sizes.output_dim,
                    .out = out,
                    .rows = callers};
  if (latent->sizes.query_latent > 0) layer.q_up = resident[1].Bind();
  return LatentLayerOp{attention, layer};
}

}  // namespace attnd::engine
