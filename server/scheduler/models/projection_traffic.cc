#include "server/scheduler/models/projection_traffic.h"

#include <algorithm>

namespace attnd::scheduler {
namespace {

// Rows that are read of each operand.
struct Reads {
  int64_t staying = 0;
  int64_t moving = 0;
};

// Tiles [begin, end) lie in one block.
void AddWithinBlock(const ProjectionLayout& layout, int64_t begin, int64_t end, Reads& reads) {
  const int64_t block = layout.BlockOf(begin);
  const int64_t width = layout.WidthOf(block);
  const int64_t in_block = begin - layout.FirstTileOf(block);
  const int64_t count = end - begin;
  reads.moving += layout.moving.RowsOf(in_block / width, CeilDiv(in_block + count, width));
  // The stationary tiles run on to the block's end, and then from its start.
  const int64_t first = block * layout.block_tiles;
  const int64_t from = in_block % width;
  const int64_t to = from + std::min(count, width);
  reads.staying += layout.staying.RowsOf(first + from, first + std::min(to, width));
  if (to > width) reads.staying += layout.staying.RowsOf(first, first + to - width);
}

void AddDomain(const ProjectionLayout& layout, int64_t begin, int64_t end, Reads& reads) {
  if (begin == end) return;
  const int64_t first = layout.BlockOf(begin);
  const int64_t last = layout.BlockOf(end - 1);
  if (first == last) return AddWithinBlock(layout, begin, end, reads);
  AddWithinBlock(layout, begin, layout.FirstTileOf(first + 1), reads);
  AddWithinBlock(layout, layout.FirstTileOf(last), end, reads);
  const int64_t whole = last - first - 1;
  reads.staying += whole * layout.block();
  reads.moving += whole * layout.moving.rows;
}

}  // namespace

ProjectionTraffic ModelTraffic(const Projection& projection, const ProjectionLayout& layout) {
  Reads reads;
  for (size_t domain = 0; domain + 1 < layout.starts.size(); ++domain) {
    AddDomain(layout, layout.starts[domain], layout.starts[domain + 1], reads);
  }
  const double element = SizeOf(projection.dtype);
  const double row_bytes = element * projection.inputs;
  ProjectionTraffic traffic{.input_bytes = static_cast<double>(reads.staying) * row_bytes,
                            .weight_bytes = static_cast<double>(reads.moving) * row_bytes,
                            .output_bytes = element * projection.tokens * projection.outputs};
  if (layout.stationary == Stationary::kWeight) {
    std::swap(traffic.input_bytes, traffic.weight_bytes);
  }
  return traffic;
}

SchemeTraffic CompareSchemes(const Projection& projection, const Topology& topology,
                             const TileShape& shape) {
  const auto fixed = [&](Stationary order) {
    return ModelTraffic(projection, LayOutProjection(projection, topology, {&shape, 1}, order));
  };
  const double each = projection.flops() / 2 * SizeOf(projection.dtype);
  SchemeTraffic schemes{.no_reuse = {each, each, each},
                        .input_stationary = fixed(Stationary::kInput),
                        .weight_stationary = fixed(Stationary::kWeight)};
  schemes.adaptive = schemes.Of(AdaptiveOrder(projection));
  return schemes;
}

}  // namespace attnd::scheduler
