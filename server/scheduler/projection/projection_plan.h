// Cuts a projection into tiles, orders them, and places them on cache domains. Pure functions.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/api/plan.h"
#include "kernels/api/projection.h"
#include "kernels/api/topology.h"

namespace attnd::scheduler {

// Tile-based adaptive stationary: the smaller operand stays.
constexpr Stationary AdaptiveOrder(const Projection& projection) {
  return projection.tokens < projection.outputs ? Stationary::kInput : Stationary::kWeight;
}

// x's tokens or the weight's outputs, cut into tiles.
struct TiledRows {
  int64_t rows = 1;
  int64_t side = 1;

  int64_t tiles() const { return CeilDiv(rows, side); }
  // The rows of tiles [begin, end).
  int64_t RowsOf(int64_t begin, int64_t end) const {
    return (end * side < rows ? end * side : rows) - begin * side;
  }
};

// A plan without its lists of tiles. Tiles are numbered by stationary block, then by moving tile,
// then by stationary tile. So those that a domain's workers run at once share their moving tiles.
struct ProjectionLayout {
  TileShape shape;
  Stationary stationary = Stationary::kInput;
  TiledRows staying;
  TiledRows moving;
  int64_t block_tiles = 1;  // Stationary tiles in each block but the last, which may have fewer.
  std::vector<int64_t> starts;  // Domain d has the tiles from starts[d] up to starts[d + 1].

  int64_t tiles() const { return staying.tiles() * moving.tiles(); }
  int32_t block() const { return static_cast<int32_t>(block_tiles * staying.side); }
  int64_t BlockOf(int64_t tile) const { return tile / (block_tiles * moving.tiles()); }
  int64_t FirstTileOf(int64_t block) const { return block * block_tiles * moving.tiles(); }
  // The stationary tiles of one block.
  int64_t WidthOf(int64_t block) const {
    const int64_t left = staying.tiles() - block * block_tiles;
    return left < block_tiles ? left : block_tiles;
  }
};

// Takes the first of `shapes` with the least cost times waves, and AdaptiveOrder unless `forced`.
// Blocks are even, and fill at most a third of the smallest cache, but have at least one tile. Each
// domain gets a range of tiles in proportion to how many it runs at once. This function's running
// time does not depend on the sizes.
ProjectionLayout LayOutProjection(const Projection& projection, const Topology& topology,
                                  std::span<const TileShape> shapes,
                                  std::optional<Stationary> forced = std::nullopt);

ProjectionPlan ListTiles(const ProjectionLayout& layout);

inline ProjectionPlan PlanProjection(const Projection& projection, const Topology& topology,
                                     std::span<const TileShape> shapes,
                                     std::optional<Stationary> forced = std::nullopt) {
  return ListTiles(LayOutProjection(projection, topology, shapes, forced));
}

}  // namespace attnd::scheduler
