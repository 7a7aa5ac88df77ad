// The shapes of the wide kernel, and what a block keeps in shared memory.
#pragma once

#include "kernels/nvidia/common/row.cuh"
#include "kernels/nvidia/common/tma.cuh"
#include "kernels/nvidia/hopper/warpgroup.h"

namespace attnd::hopper::wide {

inline constexpr int kRows = kGroupRows;
inline constexpr int kKeys = 32;
inline constexpr int kValueDim = 512;
inline constexpr int kLoadWarps = 4;
inline constexpr int kScoreWarps = 4;
inline constexpr int kValueWarps = 8;
inline constexpr int kThreads = 32 * (kLoadWarps + kScoreWarps + kValueWarps);
inline constexpr int kColumnsInRegisters = 448;  // Of Q.

// A tile of K or V has eight pieces of 64 columns. K's columns from 512 on are a ninth, its tail.
inline constexpr int kPieceBytes = kKeys * kPieceRowBytes;
inline constexpr int kPieces = kValueDim / kSwizzleElements;
// A warp loads a strip of a 16-bit tile.
inline constexpr int kStripRows = kPageBoxRows;
inline constexpr int kStrips = kKeys / kStripRows;
inline constexpr int kStoredStages = 3;
// Q passes through the ring of tiles, on its way to registers.
inline constexpr int kQueryUses = kRows / kKeys;
// The scheduler counts one step for an item's start and end, which take as long as several tiles.
inline constexpr int kStepTiles = 4;

// 64 rows need 64 KiB of K and V for each 4.2 MFLOP, which is more than L2 gives. So where TMA can
// load them, a pair of blocks takes 128 rows, and each sends half of every tile to both.
template <DType Stored, bool Paired = false>
struct Shape {
  static constexpr DType kStored = Stored;
  static constexpr bool kQuantized = IsQuantized(Stored);
  // What the tensor cores multiply. f16 holds every fp8 and int8 value.
  using T = std::conditional_t<Stored == DType::kBF16, __nv_bfloat16, __half>;
  static constexpr bool kPaired = Paired;
  static constexpr int kBlocks = Paired ? 2 : 1;
  static constexpr int kKeyDim = Paired ? 512 : 576;
  static constexpr int kStages = Paired ? 6 : (kQuantized ? 4 : 5);
  // Whether a block takes further items. Value warps that widen have no time to spare for that.
  static constexpr bool kPersistent = !Paired && !kQuantized;
  static constexpr Scaling kScaling = Scaling::kFixed;
  static constexpr bool kTakesBothTypes = kQuantized;  // Of q and out, though T is f16.
};

// Scales that lie in the pages are applied as a tile is widened, to q's own type.
template <DType Stored, Scaling Where, typename Type>
struct ScaledShape : Shape<Stored> {
  using T = Type;
  static constexpr Scaling kScaling = Where;
  static constexpr bool kTakesBothTypes = false;
};

struct TensorMaps {
  CUtensorMap tiles[2];  // K and V: row maps for a pair, or else the first cache's page maps.
  bool boxed;            // Whether there are page maps.
};

// An item that a block has taken. The rings' uses count on from one job to the next.
struct Job {
  bool present;  // Otherwise the block has no more.
  WorkItem item;
  Sequence sequence;
  const int32_t* list;   // The item's resolved list, if the problem has lists.
  uint32_t first_use;    // Of the ring of tiles, after Q's.
  uint32_t first_tile;   // Of the ring of probabilities.
  float factors[kRows];  // What normalises each row's output.
  Barrier queries_loaded;
  Barrier factors_ready;
};

// A job's uses of the ring of tiles, counted from 0, in the order of the products. A tile's V
// follows the next tile's K, unless it lies in its own.
struct Schedule {
  __device__ Schedule(const cuda::Arguments& arguments, const WorkItem& item)
      : v_in_k(arguments.v_in_k), tiles(cuda::Uniform(CeilDiv(item.keys.size(), kKeys))) {}

  __device__ int32_t uses() const { return v_in_k ? tiles : 2 * tiles; }
  __device__ uint32_t KeyUse(int32_t tile) const { return v_in_k ? tile : max(2 * tile - 1, 0); }
  __device__ uint32_t ValueUse(int32_t tile) const {
    return v_in_k ? tile : min(2 * tile + 2, uses() - 1);
  }

  __device__ bool IsValues(int32_t use) const {
    return !v_in_k && (use % 2 == 0 ? use > 0 : use == uses() - 1);
  }
  __device__ int32_t TileOf(int32_t use) const {
    return v_in_k ? use : (use + 1) / 2 - IsValues(use);
  }

  const bool v_in_k;
  const int32_t tiles;
};

// Every thread that passes data to another warp itself arrives at the barrier, since
// compute-sanitizer cannot follow an arrival that one lane makes for its warp.
template <typename S>
struct Block {
  alignas(1024) char buffers[S::kStages][kKeys * S::kKeyDim * 2];
  char queries[kRows * (S::kKeyDim - kColumnsInRegisters) * 2];
  char probabilities[kRows * kPieceRowBytes];  // An even and an odd tile's, side by side.
  char stored[kStoredStages][S::kQuantized ? kKeys * S::kKeyDim : 16];
  float token_scales[kStoredStages][kKeys];
  int32_t largest_scales[2];    // The bits of K's and of V's, with kHasUnits.
  float2 decays[2][kRows / 2];  // What rescales the earlier output, in each quad's two rows.
  cuda::Row rows[kRows];
  Job jobs[2];
  Ring<2> job_ring;
  Ring<S::kStages> tile_ring;
  Ring<kStoredStages> stored_ring;
  Ring<2> probability_ring;
  bool cancelled;

  static constexpr int kWideningWarps =
      kValueWarps + (S::kScaling == Scaling::kMlaRecord ? kLoadWarps : 0);
  static constexpr int kTileFillers =
      S::kPaired ? 1 : 32 * (S::kQuantized ? kWideningWarps : kStrips);

  __device__ __forceinline__ void Init() {
    largest_scales[0] = largest_scales[1] = 0;
    job_ring.Init(32, kThreads);
    tile_ring.Init(kTileFillers, S::kBlocks * kValueWarps);
    stored_ring.Init(kLoadWarps, 32 * kValueWarps);
    probability_ring.Init(32 * kScoreWarps, 32 * kValueWarps);
    for (Job& job : jobs) {
      job.queries_loaded.Init(32 * kLoadWarps);
      job.factors_ready.Init(32 * kScoreWarps);
    }
    FenceForCopies();
  }

  __device__ __forceinline__ Job& AwaitJob(uint32_t index) {
    job_ring.AwaitFull(index);
    return jobs[index % 2];
  }

  __device__ __forceinline__ char* Buffer(uint32_t use) { return buffers[tile_ring.StageOf(use)]; }

  // Called by each of the `Warps` that have read a buffer.
  template <int Warps>
  __device__ __forceinline__ void Release(uint32_t use) {
    Barrier& emptied = tile_ring.emptied[tile_ring.StageOf(use)];
    if (cuda::LaneIndex() >= S::kBlocks * kValueWarps / Warps) return;
    S::kPaired ? emptied.ArriveIn(cuda::LaneIndex() % S::kBlocks) : emptied.Arrive();
  }
};

// Waits for the other warps of the same role.
enum Meeting { kScoreMeeting = 1, kValueMeeting };
template <Meeting Name, int Warps>
__device__ __forceinline__ void Meet() {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"n"(int{Name}), "n"(32 * Warps) : "memory");
}

// f16 has too little range for some scales, so those of an item are counted in a unit.
template <typename S>
inline constexpr bool kHasUnits =
    S::kScaling != Scaling::kFixed && std::is_same_v<typename S::T, __half>;

// A warp's part of a job. `warp` counts within its warpgroup, and one that multiplies has 16 rows.
template <typename S>
struct Rows {
  __device__ int InBlock(int row) const { return warp * kWarpRows + cuda::RowOf(row); }
  __device__ uint32_t parity() const { return Ring<2>::ParityOf(index); }  // Of the job's barriers.
  __device__ uint32_t first_use() const {
    return S::kPersistent ? cuda::Uniform(job.first_use) : kQueryUses;
  }
  __device__ uint32_t first_tile() const {
    return S::kPersistent ? cuda::Uniform(job.first_tile) : 0;
  }
  __device__ int Quad() const { return warp * 8 + cuda::RowOf(0); }
  __device__ int FirstOfBlock() const { return blockIdx.x % S::kBlocks * kRows; }
  __device__ int First() const { return FirstOfBlock() + warp * kWarpRows; }
  __device__ int InItem(int row) const { return First() + cuda::RowOf(row); }

  Block<S>& block;
  const cuda::Arguments& arguments;
  Job& job;
  const uint32_t index;  // Of the job, in its block.
  const int warp;
};

}  // namespace attnd::hopper::wide
