#include "server/scheduler/projection/projection_plan.h"

#include <algorithm>

namespace attnd::scheduler {
namespace {

// The cache is this many times as large as a stationary block. The rest is for the moving tiles and
// the outputs that pass through.
constexpr int64_t kBlocksInCache = 3;

int64_t TilesAtOnce(const CacheDomain& domain, const TileShape& shape) {
  return std::max(1, domain.workers / shape.workers);
}

int64_t TilesAtOnce(const Topology& topology, const TileShape& shape) {
  int64_t total = 0;
  for (const CacheDomain& domain : topology.domains) total += TilesAtOnce(domain, shape);
  return total;
}

double TimeOf(const Projection& projection, const Topology& topology, const TileShape& shape) {
  const int64_t tiles = TiledRows{projection.tokens, shape.tokens}.tiles() *
                        TiledRows{projection.outputs, shape.outputs}.tiles();
  return static_cast<double>(CeilDiv(tiles, TilesAtOnce(topology, shape))) * shape.cost;
}

int64_t BlockTiles(const Projection& projection, const Topology& topology,
                   const TiledRows& staying) {
  const int64_t cache =
      std::ranges::min(topology.domains, {}, &CacheDomain::cache_bytes).cache_bytes;
  const int64_t row_bytes = int64_t{projection.inputs} * SizeOf(projection.dtype);
  const int64_t rows = cache / kBlocksInCache / row_bytes;
  if (rows >= staying.rows) return staying.tiles();
  const int64_t blocks = CeilDiv(staying.tiles(), std::max<int64_t>(rows / staying.side, 1));
  return CeilDiv(staying.tiles(), blocks);
}

OutputTile TileAt(const ProjectionLayout& layout, int64_t index) {
  const int64_t block = layout.BlockOf(index);
  const int64_t in_block = index - layout.FirstTileOf(block);
  const int64_t width = layout.WidthOf(block);
  const auto rows = [](const TiledRows& of, int64_t tile) {
    return std::pair(static_cast<int32_t>(tile * of.side),
                     static_cast<int32_t>(of.RowsOf(tile, tile + 1)));
  };
  auto tokens = rows(layout.staying, block * layout.block_tiles + in_block % width);
  auto outputs = rows(layout.moving, in_block / width);
  if (layout.stationary == Stationary::kWeight) std::swap(tokens, outputs);
  return {tokens.first, tokens.second, outputs.first, outputs.second};
}

}  // namespace

ProjectionLayout LayOutProjection(const Projection& projection, const Topology& topology,
                                  std::span<const TileShape> shapes,
                                  std::optional<Stationary> forced) {
  const TileShape shape = std::ranges::min(
      shapes, {}, [&](const TileShape& each) { return TimeOf(projection, topology, each); });
  ProjectionLayout layout{.shape = shape,
                          .stationary = forced.value_or(AdaptiveOrder(projection)),
                          .staying = {projection.tokens, shape.tokens},
                          .moving = {projection.outputs, shape.outputs},
                          .starts = {0}};
  if (layout.stationary == Stationary::kWeight) std::swap(layout.staying, layout.moving);
  layout.block_tiles = BlockTiles(projection, topology, layout.staying);

  const int64_t wave = TilesAtOnce(topology, shape);
  int64_t before = 0;
  for (const CacheDomain& domain : topology.domains) {
    before += TilesAtOnce(domain, shape);
    layout.starts.push_back(layout.tiles() / wave * before +
                            CeilDiv(layout.tiles() % wave * before, wave));
  }
  return layout;
}

ProjectionPlan ListTiles(const ProjectionLayout& layout) {
  ProjectionPlan plan{
      .shape = layout.shape, .stationary = layout.stationary, .block = layout.block()};
  for (size_t domain = 0; domain + 1 < layout.starts.size(); ++domain) {
    std::vector<OutputTile>& tiles = plan.domains.emplace_back();
    tiles.reserve(layout.starts[domain + 1] - layout.starts[domain]);
    for (int64_t index = layout.starts[domain]; index < layout.starts[domain + 1]; ++index) {
      tiles.push_back(TileAt(layout, index));
    }
  }
  return plan;
}

}  // namespace attnd::scheduler
