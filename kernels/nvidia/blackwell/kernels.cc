#include "kernels/nvidia/blackwell/kernels.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/nvidia/blackwell/describe.h"
#include "kernels/nvidia/blackwell/image.h"
#include "kernels/nvidia/common/plain.h"
#include "kernels/nvidia/common/widen.h"

namespace attnd::blackwell {
namespace {

constexpr int32_t kNarrow = 64;
constexpr int32_t kWide = 128;
// The ablation in bench/kernels/ladder.py starts from this tile, and masked sequences get it.
constexpr TileSize kSmall{64, 64};

// One way to run the kernel.
struct Choice {
  int architecture;
  TileSize tile;
  bool fast_math = true;
  bool split_loop = true;
  bool longest_first = true;
};

// The tuner's tiles are those that are built for bf16, since the tile that only
// bench/kernels/ladder.py uses is built for f16 alone.
std::vector<TileSize> TilesFor(int architecture) {
  std::vector<TileSize> tiles;
  for (const Image& image : Images()) {
    const Variant& variant = image.variant;
    if (variant == Variant{architecture, variant.tile, DType::kBF16, kWide, Form::kFast}) {
      tiles.push_back(variant.tile);
    }
  }
  return tiles;
}

int32_t LargestDim(const Problem& problem) { return std::max(problem.key_dim, problem.value_dim); }

bool Supports(const Problem& problem) {
  return cuda::HasAlignedHeads(problem) && LargestDim(problem) <= kWide &&
         cuda::HasPlainScores(problem);
}

bool SupportsOnLadder(const Problem& problem) {
  return Supports(problem) && problem.dtype == DType::kF16 && LargestDim(problem) > kNarrow;
}

// A mask is read byte by byte, which would cost the other sequences their registers.
std::vector<Variant> VariantsFor(const Problem& problem, const Choice& choice) {
  std::vector<Variant> variants = {{choice.architecture, choice.tile, problem.dtype,
                                    LargestDim(problem) <= kNarrow ? kNarrow : kWide,
                                    choice.fast_math ? Form::kFast : Form::kExact}};
  if (std::ranges::any_of(problem.sequences, &Sequence::mask_keys)) {
    variants.push_back({choice.architecture, kSmall, problem.dtype, kWide, Form::kMasked});
  }
  return variants;
}

gpu::Scratch Prepare(const Problem& problem, const Choice& choice, int64_t items) {
  for (const Variant& variant : VariantsFor(problem, choice)) {
    const absl::Status loaded = FindTileKernel(variant).status();
    if (!loaded.ok()) return {.failure = std::string(loaded.message())};
  }
  return {.bytes = TaskBytes(items, choice.tile.rows)};
}

cudaError_t Launch(const Problem& problem, const Choice& choice, cuda::Arguments arguments,
                   cudaStream_t stream) {
  cudaError_t error = LaunchDescribe(
      arguments, {choice.tile.rows, choice.split_loop, choice.longest_first}, stream);
  auto parameters = std::to_array<void*>(
      {static_cast<void*>(&arguments.scratch), static_cast<void*>(&arguments.tickets),
       &arguments.q_heads, &arguments.key_dim, &arguments.value_dim});
  for (const Variant& variant : VariantsFor(problem, choice)) {
    if (error != cudaSuccess) break;
    const absl::StatusOr<CUfunction> kernel = FindTileKernel(variant);
    if (!kernel.ok()) return cudaErrorSymbolNotFound;
    const dim3 blocks(arguments.item_count, choice.tile.rows / variant.tile.rows);
    error = LaunchTileKernel(*kernel, blocks, parameters.data(), stream);
  }
  return error;
}

cuda::KernelSpec SpecOf(const Choice& choice) {
  const TileSize tile = choice.tile;
  return {.name = absl::StrCat("tile-", tile.rows, "x", tile.keys,
                               choice.fast_math ? "" : "/no-fast-math",
                               choice.split_loop ? "" : "/no-split-loop",
                               choice.longest_first ? "" : "/no-longest-first"),
          .runs_on = HasTileCode,
          .takes = {.token_scales = true},
          .supports = Supports,
          .tiling =
              [tile](const Problem&) {
                return Tiling{.rows = tile.rows, .keys = tile.keys, .row_step = tile.rows};
              },
          .packed_bytes = cuda::BytesToWidenPages,
          .pack = cuda::LaunchWiden,
          .prepare = [choice](const Problem& problem,
                              int64_t items) { return Prepare(problem, choice, items); },
          .launch =
              [choice](const Problem& problem, const cuda::Arguments& arguments, uint32_t,
                       cudaStream_t stream) { return Launch(problem, choice, arguments, stream); }};
}

}  // namespace

std::vector<cuda::KernelSpec> TileKernels(const cudaDeviceProp& device) {
  const int architecture = ArchitectureOf(device);
  std::vector<cuda::KernelSpec> kernels;
  for (const TileSize tile : TilesFor(architecture))
    kernels.push_back(SpecOf({architecture, tile}));
  return kernels;
}

std::vector<cuda::KernelSpec> LadderKernels(const cudaDeviceProp& device) {
  const int architecture = ArchitectureOf(device);
  std::vector<TileSize> tiles = TilesFor(architecture);
  const size_t candidates = tiles.size();
  if (std::ranges::count(tiles, kSmall) == 0) tiles.push_back(kSmall);
  std::vector<cuda::KernelSpec> kernels;
  for (size_t index = 0; index < tiles.size(); ++index) {
    // A tuner's tile with no optimisation switched off is already among TileKernels.
    for (int off = index < candidates ? 1 : 0; off < 8; ++off) {
      kernels.push_back(
          SpecOf({architecture, tiles[index], (off & 1) == 0, (off & 2) == 0, (off & 4) == 0}));
      kernels.back().supports = SupportsOnLadder;
    }
  }
  return kernels;
}

}  // namespace attnd::blackwell
