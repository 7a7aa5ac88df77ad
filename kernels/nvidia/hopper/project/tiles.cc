#include "kernels/nvidia/hopper/project/tiles.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <tuple>
#include <utility>

namespace attnd::hopper {
namespace {

constexpr int kSlabInputs = 64;
// The server checks each offered tile as it starts, so the offer is short.
constexpr size_t kMostOffered = 8;
constexpr int kMostWholeHeight = MostWholeHeight(kWholeTokens.least);

// Where the weight is tall, two warps write each 32 outputs together.
constexpr Sides kWholeWeightHeights{2 * kWarpRows, kMostWholeHeight, 2 * kWarpRows};
constexpr Sides kWholeInputHeights{2 * kWarpRows, kMostWholeHeight, kWarpRows};
constexpr Sides kSplitHeights{2 * kWarpRows, kMostWidth, kWarpRows};

int64_t TilesOf(const Projection& projection, const TileShape& shape) {
  return CeilDiv<int64_t>(projection.tokens, shape.tokens) *
         CeilDiv(projection.outputs, shape.outputs);
}

int64_t WavesOf(const Projection& projection, const TileShape& shape, int multiprocessors) {
  return CeilDiv<int64_t>(TilesOf(projection, shape), std::max(1, multiprocessors / shape.workers));
}

// The 8-norm: limits that are nearly equal slow each other a little.
double SmoothMax(std::initializer_list<double> times) {
  const auto square = [](double x) { return x * x; };
  double sum = 0;
  for (const double time : times) sum += square(square(square(time)));
  return std::pow(sum, 1.0 / 8);
}

// Costs are in nanoseconds, and fitted to times on an H200 from a cold cache. These are the
// constants in which the kernels differ.
struct Rates {
  double l2_row;        // For each row of a slab that a block loads while all others load theirs.
  double weight_reads;  // How often the weight comes from memory, in effect.
};

// The time of a block's slabs. Each takes as long as its products, the loop's own instructions, or
// its rows on their way from memory, from L2 or into the multiprocessor.
double SlabsCost(const Projection& projection, const TileShape& shape, const TileLayout& layout,
                 const Rates& rates, int multiprocessors) {
  const auto waves = static_cast<double>(WavesOf(projection, shape, multiprocessors));
  const double busy =
      static_cast<double>(TilesOf(projection, shape) * shape.workers) / waves / multiprocessors;
  const double rows = std::min(projection.tokens, shape.tokens) + shape.outputs;
  // A busy GPU multiplies more slowly, and so does one that loads more.
  const double products = MultipliersOf(layout.height) * layout.width * (0.2515 + 0.05 * busy);
  const double drag = 0.036 * rows * busy;
  const double memory_rows = rates.weight_reads * projection.outputs + projection.tokens;
  const double memory = 0.0275 * memory_rows * shape.workers / waves;
  const double slab = SmoothMax({products, 87, memory, rates.l2_row * rows * busy, 0.633 * rows});
  return (slab + drag) * CeilDiv(CeilDiv(projection.inputs, kSlabInputs), shape.workers);
}

// A persistent block starts once for all of its waves.
float WholeCost(const Projection& projection, const TileShape& shape, const TileLayout& layout,
                int multiprocessors) {
  const Rates rates{.l2_row = 0.66, .weight_reads = projection.tokens <= shape.tokens ? 1.046 : 1};
  const double start = 1770 / static_cast<double>(WavesOf(projection, shape, multiprocessors));
  const double store = 1000 + 0.031 * (shape.tokens * shape.outputs);
  return static_cast<float>(start + store +
                            SlabsCost(projection, shape, layout, rates, multiprocessors));
}

// L2 evicts the weight first, which suits one row of tiles. Further rows read much of it again.
float SplitCost(const Projection& projection, const TileShape& shape, int multiprocessors) {
  const Rates rates{.l2_row = 1.29, .weight_reads = projection.tokens <= shape.tokens ? 1 : 1.53};
  const double fixed = 2390 + 0.1445 * (shape.tokens * shape.outputs) + 43 * (shape.workers - 1);
  const TileLayout layout{true, shape.outputs, shape.tokens};
  return static_cast<float>(fixed + SlabsCost(projection, shape, layout, rates, multiprocessors));
}

// The sides that are the shortest to cover `rows` with their number of tiles.
std::vector<int> TightSides(const Sides& sides, int64_t rows) {
  std::vector<int> tight = {sides.least};
  for (int side = sides.least; side <= sides.most; side += sides.step) {
    if (CeilDiv<int64_t>(rows, side) < CeilDiv<int64_t>(rows, tight.back())) tight.push_back(side);
  }
  return tight;
}

double TimeOf(const Projection& projection, const TileShape& shape, int multiprocessors) {
  return shape.cost * static_cast<double>(WavesOf(projection, shape, multiprocessors));
}

// Of equal tiles, those with fewer rows of x come first.
std::vector<TileShape> Quickest(std::vector<TileShape> shapes, const Projection& projection,
                                int multiprocessors) {
  std::ranges::sort(shapes, {}, [&](const TileShape& shape) {
    return std::tuple(TimeOf(projection, shape, multiprocessors), shape.tokens, shape.outputs);
  });
  shapes.resize(std::min(shapes.size(), kMostOffered));
  return shapes;
}

}  // namespace

std::optional<TileLayout> LayoutOf(const TileShape& shape) {
  const bool weight_fits = kWholeWeightHeights.Has(shape.outputs) &&
                           kWholeTokens.Has(shape.tokens) &&
                           shape.outputs <= MostWholeHeight(shape.tokens);
  const bool input_fits = kWholeInputHeights.Has(shape.tokens) &&
                          kWholeOutputs.Has(shape.outputs) &&
                          shape.tokens <= MostWholeHeight(shape.outputs);
  if (shape.workers != 1 || (!weight_fits && !input_fits)) return std::nullopt;
  const TileLayout weight{true, shape.outputs, shape.tokens};
  const TileLayout input{false, shape.tokens, shape.outputs};
  if (!weight_fits || !input_fits) return weight_fits ? weight : input;
  // With equal padding, fewer warps read less from shared memory.
  const auto work = [](const TileLayout& layout) {
    return std::pair(MultipliersOf(layout.height) * layout.width, MultipliersOf(layout.height));
  };
  return work(input) < work(weight) ? input : weight;
}

int InboxBytes(const TileShape& shape) {
  return CeilDiv(shape.outputs / kWarpRows, shape.workers) * (shape.workers - 1) * kWarpRows *
         shape.tokens * static_cast<int>(sizeof(float));
}

std::vector<TileShape> WholeTiles(const Projection& projection, int multiprocessors) {
  std::vector<TileShape> shapes;
  for (const bool weight_is_tall : {false, true}) {
    const std::vector<int> all_outputs =
        TightSides(weight_is_tall ? kWholeWeightHeights : kWholeOutputs, projection.outputs);
    for (const int tokens :
         TightSides(weight_is_tall ? kWholeTokens : kWholeInputHeights, projection.tokens)) {
      for (const int outputs : all_outputs) {
        TileShape shape{tokens, outputs};
        const std::optional<TileLayout> layout = LayoutOf(shape);
        if (!layout || layout->weight_is_tall != weight_is_tall) continue;
        shape.cost = WholeCost(projection, shape, *layout, multiprocessors);
        shapes.push_back(shape);
      }
    }
  }
  return Quickest(std::move(shapes), projection, multiprocessors);
}

std::vector<TileShape> SplitTiles(const Projection& projection, int multiprocessors) {
  std::vector<TileShape> shapes;
  const std::vector<int> all_outputs = TightSides(kSplitHeights, projection.outputs);
  for (const int tokens : TightSides(kSplitTokens, projection.tokens)) {
    for (const int outputs : all_outputs) {
      for (const int parts : {1, 2, 4}) {
        TileShape shape{tokens, outputs, parts};
        const int64_t blocks = TilesOf(projection, shape) * parts;
        // Clusters of four cannot use every multiprocessor.
        const bool at_once = blocks <= (parts == 4 ? multiprocessors * 7 / 8 : multiprocessors);
        const bool one_row = projection.tokens <= tokens && parts < 4;
        if (parts > CeilDiv(projection.inputs, kSlabInputs) || InboxBytes(shape) > 64 * 1024 ||
            !(at_once || one_row)) {
          continue;
        }
        shape.cost = SplitCost(projection, shape, multiprocessors);
        shapes.push_back(shape);
      }
    }
  }
  return Quickest(std::move(shapes), projection, multiprocessors);
}

// A kernel is chosen before the device is known, so this assumes an H100 SXM or an H200.
bool PrefersSplit(const Projection& projection) {
  constexpr int kMultiprocessors = 132;
  if (projection.tokens <= 64) return true;
  const std::vector<TileShape> split = SplitTiles(projection, kMultiprocessors);
  if (split.empty() || WavesOf(projection, split.front(), kMultiprocessors) > 1) return false;
  const TileShape whole = WholeTiles(projection, kMultiprocessors).front();
  return projection.outputs % 8 != 0 ||
         split.front().cost < TimeOf(projection, whole, kMultiprocessors);
}

}  // namespace attnd::hopper
