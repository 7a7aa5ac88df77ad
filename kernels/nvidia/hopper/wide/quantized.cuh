// fp8 and int8 K and V come into a ring of their own as they are stored. The value warps, which
// have the time, widen them from there to 16 bits.
#pragma once

#include "kernels/gpu/kernels/page_scales.h"
#include "kernels/nvidia/common/ptx/quantized.cuh"
#include "kernels/nvidia/hopper/wide/source.cuh"

namespace attnd::hopper::wide {

inline constexpr int kStoredRows = kKeys / kLoadWarps;  // A warp's rows of each tile.

// Of a record, the stored ring takes all that comes before the rotary part.
inline constexpr uint32_t kRecordHead = offsetof(MlaRecord, rotary);

// A load warp's rows of each tile. Lane i works for row i % kStoredRows.
template <typename S>
class StoredLoader {
 public:
  __device__ __forceinline__ explicit StoredLoader(const Rows<S>& own)
      : block_(own.block),
        source_(own.arguments, own.job),
        schedule_(own.arguments, own.job.item),
        row_(own.warp * kStoredRows + cuda::LaneIndex() % kStoredRows) {}

  __device__ __forceinline__ void Run() const {
    // A rotary part needs no widening. It goes straight to its tile, once that has a buffer.
    constexpr int kLag = kRecords ? kStoredStages : 0;
    if (schedule_.uses() == 0) return;
    const bool once = source_.IsReadOnce();
    int32_t next_keys = KeysFrom(0);
    uint32_t vectors = 0;
    uint32_t last_vectors = 0;
#pragma unroll 1
    for (int32_t use = 0; use < schedule_.uses() + kLag; ++use) {
      if (use % kBatch == 0) {
        last_vectors = vectors;
        vectors = source_.VectorOf(next_keys);
        next_keys = KeysFrom(use + kBatch);
      }
      if (kRecords && use >= kLag) {
        LoadRotary(use - kLag, Own(use % kBatch < kLag ? last_vectors : vectors, use - kLag));
      }
      if (use < schedule_.uses()) Load(use, Own(vectors, use), once);
    }
  }

 private:
  static constexpr bool kRecords = S::kScaling == Scaling::kMlaRecord;
  static constexpr int kBatch = 32 / kStoredRows;  // The uses whose vectors are looked up at once.

  __device__ __forceinline__ int32_t KeysFrom(int32_t use) const {
    return source_.KeyAt(schedule_.TileOf(use + cuda::LaneIndex() / kStoredRows) * kKeys + row_);
  }
  __device__ __forceinline__ uint32_t Own(uint32_t batch, int32_t use) const {
    return __shfl_sync(cuda::kWholeWarp, batch, use * kStoredRows + row_ % kStoredRows);
  }

  __device__ __forceinline__ void Load(int32_t use, uint32_t vector, bool once) const {
    const int lane = cuda::LaneIndex();
    const int stage = block_.stored_ring.StageOf(use);
    const bool values = !kRecords && schedule_.IsValues(use);
    const uint32_t pitch = kRecords ? S::kKeyDim : source_.Dim(values);
    const uint32_t bytes = kRecords ? kRecordHead : pitch;
    const int rows = !kRecords && LieTogether<kStoredRows>(vector) ? kStoredRows : 1;
    char* to = block_.stored[stage] + row_ * pitch;
    const char* from =
        source_.Vectors(values) + uint64_t{vector} * (kRecords ? sizeof(MlaRecord) : pitch);
    Barrier& filled = block_.stored_ring.AwaitEmpty(use);
    if (S::kScaling == Scaling::kByToken && lane < kStoredRows) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                       SharedAddress(&block_.token_scales[stage][row_])),
                   "l"(source_.Scales(values) + vector)
                   : "memory");
      filled.ExpectOwnCopies();
    }
    __syncwarp();
    if (lane == 0) filled.ArriveAndExpect(kStoredRows * bytes);
    __syncwarp();
    if (kRecords && lane >= 2 * kStoredRows) {
      cuda::Prefetch(from + (lane < 3 * kStoredRows ? kRecordHead : sizeof(MlaRecord) - 1));
    }
    if (lane * rows >= kStoredRows) return;
    once ? StreamBytes(to, from, rows * bytes, filled) : SendBytes(to, from, rows * bytes, filled);
  }

  __device__ __forceinline__ void LoadRotary(int32_t use, uint32_t vector) const {
    use += kQueryUses;
    const int chunk = cuda::LaneIndex() / kStoredRows;
    const char* from =
        source_.Vectors(false) + uint64_t{vector} * sizeof(MlaRecord) + kRecordHead + 16 * chunk;
    const uint32_t to =
        SharedAddress(block_.Buffer(use)) + kPieces * kPieceBytes + SwizzledOffset(row_, chunk);
    Barrier& filled = block_.tile_ring.AwaitEmpty(use);
    cuda::CopyOrClear(to, from, true);
    cuda::CopyOrClear(to ^ 64, from + 64, true);
    filled.ExpectOwnCopies();
    filled.Arrive();
  }

  Block<S>& block_;
  const Source source_;
  const Schedule schedule_;
  const int row_;
};

template <typename S>
__device__ __forceinline__ gpu::PowerOfTwo UnitOf(const Block<S>& block, bool values) {
  return gpu::F16UnitFor(__int_as_float(block.largest_scales[values]));
}

// The value warps call it before they widen any tile.
template <typename S>
__device__ __forceinline__ void FindLargestScales(const Rows<S>& own) {
  const Source source(own.arguments, own.job);
  float largest[2] = {};  // fmaxf passes over a NaN.
#pragma unroll 4
  for (int32_t place = threadIdx.x % (32 * kValueWarps); place < own.job.item.keys.size();
       place += 32 * kValueWarps) {
    const uint32_t vector = source.VectorOf(source.KeyAt(place));
#pragma unroll
    for (int side = 0; side < 2; ++side)
      largest[side] = fmaxf(largest[side], fabsf(source.Scales(side)[vector]));
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int32_t bits = __reduce_max_sync(cuda::kWholeWarp, __float_as_int(largest[side]));
    if (cuda::LaneIndex() == 0) atomicMax(&own.block.largest_scales[side], bits);
  }
  Meet<kValueMeeting, kValueWarps>();
}

// Four stored bytes as two pairs of S::T.
template <typename S>
__device__ __forceinline__ uint2 WidenFour(uint32_t bytes, float scale) {
  if constexpr (S::kScaling == Scaling::kFixed) {
    return cuda::WidenToF16<S::kStored, false>(bytes);
  } else {
    const uint2 halves = cuda::WidenToF16<S::kStored, false>(bytes);
    const auto scaled = [&](uint32_t pair) {
      const float2 two = __half22float2(reinterpret_cast<const __half2&>(pair));
      return cuda::Pack<typename S::T>(two.x * scale, two.y * scale);
    };
    return {scaled(halves.x), scaled(halves.y)};
  }
}

// Widens eight rows of half of a use's pieces, with the tail in the second half. Four lanes take a
// row of a piece. Columns past the vectors' end become zeros.
template <typename S>
__device__ __forceinline__ void Widen(const Rows<S>& own, int half, uint32_t use, bool values) {
  constexpr int kOwnPieces = kPieces / 2;
  constexpr int kAhead = 2;  // Reads in flight. The tensor cores keep shared memory busy.
  constexpr bool kRecords = S::kScaling == Scaling::kMlaRecord;
  Block<S>& block = own.block;
  // Reading it here keeps the compiler from hoisting, and then spilling, all that depends on it.
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  const uint32_t row = own.warp * kStoredRows + lane / 4;
  const int32_t column = half * kOwnPieces * kSwizzleElements + lane % 4 * 16;
  const int stage = block.stored_ring.StageOf(use);
  const int32_t bytes =
      kRecords ? MlaRecord::kLatent : (values ? own.arguments.value_dim : own.arguments.key_dim);
  const char* vector = block.stored[stage] + row * (kRecords ? S::kKeyDim : bytes);
  const char* from = vector + column;
  uint4 chunks[kAhead];
  const auto read = [&](int piece) {
    const int byte = piece * kSwizzleElements;
    chunks[piece % kAhead] =
        kRecords || byte < bytes - column ? *reinterpret_cast<const uint4*>(from + byte) : uint4{};
  };
  const auto write = [](uint32_t to, uint32_t low, uint32_t high, float scale) {
    const uint2 early = WidenFour<S>(low, scale);
    const uint2 late = WidenFour<S>(high, scale);
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(early.x), "r"(early.y),
                 "r"(late.x), "r"(late.y)
                 : "memory");
  };
  const bool tail = half == 1 && bytes > kValueDim;
  const uint32_t to = SharedAddress(block.Buffer(kQueryUses + use)) +
                      half * kOwnPieces * kPieceBytes + row * kPieceRowBytes +
                      (lane % 4 * 2 ^ lane / 4) * 16;
  block.stored_ring.AwaitFull(use);
#pragma unroll
  for (int piece = 0; piece < kAhead; ++piece) read(piece);
  float2 scales = {};  // Of the first two pieces, and of the rest.
  if (kRecords)
    scales = reinterpret_cast<const float2*>(vector + offsetof(MlaRecord, scales))[half];
  if (S::kScaling == Scaling::kByToken) scales.x = scales.y = block.token_scales[stage][row];
  if (kHasUnits<S>) scales.x = scales.y = scales.x * UnitOf(block, values).inverse();
  Barrier& filled = block.tile_ring.AwaitEmpty(kQueryUses + use);
#pragma unroll
  for (int piece = 0; piece <= kOwnPieces; ++piece) {
    if (piece == kOwnPieces && !tail) break;
    const uint4 chunk = chunks[piece % kAhead];
    const float scale = piece < 2 ? scales.x : scales.y;
    write(to + piece * kPieceBytes, chunk.x, chunk.y, scale);
    write((to ^ 16) + piece * kPieceBytes, chunk.z, chunk.w, scale);
    const int next = piece + kAhead;
    if (next < kOwnPieces || (next == kOwnPieces && tail)) read(next);
  }
  block.stored_ring.Release(use);
  filled.Arrive();
}

}  // namespace attnd::hopper::wide
