// The tiles of Hopper's two projection kernels: which there are, and what each costs. Pure
// functions.
#pragma once

#include <optional>
#include <vector>

#include "kernels/api/plan.h"
#include "kernels/api/projection.h"
#include "kernels/base/host_device.h"
#include "kernels/nvidia/hopper/warpgroup.h"

namespace attnd::hopper {

// A product has a tall operand, of which each warp takes 16 rows. The other operand's rows are the
// product's columns, and their number is its width.
inline constexpr int kMostWidth = 256;

// The warps that multiply, which come in whole warpgroups.
ATTND_SHARED int MultipliersOf(int height) { return RoundUp(height, kGroupRows) / kWarpRows; }

// The sides least, least + step, ... most.
struct Sides {
  int least;
  int most;
  int step;

  bool Has(int side) const { return side >= least && side <= most && (side - least) % step == 0; }
};

// The widths for which each kernel is compiled.
inline constexpr Sides kWholeTokens{64, kMostWidth, 8};
inline constexpr Sides kWholeOutputs{64, kMostWidth, 16};
inline constexpr Sides kSplitTokens{32, 128, 8};

// A third warpgroup leaves each thread 128 registers.
constexpr int MostWholeHeight(int width) { return (width <= 192 ? 3 : 2) * kGroupRows; }

// How a tile of hopper-project lies on the warps.
struct TileLayout {
  bool weight_is_tall;
  int height;
  int width;
};

// The layout that multiplies the least padding, or none if hopper-project has no such tile.
std::optional<TileLayout> LayoutOf(const TileShape& shape);

// The room in each block of hopper-project-split for the sums of its cluster's other blocks.
int InboxBytes(const TileShape& shape);

// Each kernel's most promising tiles, with their costs in nanoseconds.
std::vector<TileShape> WholeTiles(const Projection& projection, int multiprocessors);
std::vector<TileShape> SplitTiles(const Projection& projection, int multiprocessors);

// Whether hopper-project-split should take a projection that both kernels could run.
bool PrefersSplit(const Projection& projection);

}  // namespace attnd::hopper
